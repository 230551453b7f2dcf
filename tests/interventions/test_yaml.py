"""Keys and values that YAML 1.1 reads as booleans or as None."""

import gymnasium as gym
import pytest
import yaml
from gymnasium.envs.registration import EnvSpec

from effectwrap import InterventionCurriculum, Protocol, Stage, Variable, evaluate_protocols, make
from tests.toys import Counter

TIME_LIMIT = "{name: _max_episode_steps, a: [3, 3], whole: yes, on: TimeLimit}"


def make_string_knob_env(**settings):
    env = Counter()
    env.dummy_value = "off"
    return InterventionCurriculum(env, **settings)


@pytest.mark.parametrize(
    "text", [f"variables: [{TIME_LIMIT}]", f"stages: [{{variables: {TIME_LIMIT}}}]"]
)
def test_unquoted_on_key_selects_the_wrapper_and_survives_json(text):
    original = InterventionCurriculum(make("Pendulum-v1"), **yaml.safe_load(text))
    for env in (original, gym.make(EnvSpec.from_json(original.spec.to_json()))):
        env.reset(seed=0)
        assert [env.step([0.0])[3] for _ in range(3)] == [False, False, True]


def test_unquoted_on_key_selects_the_wrapper_in_a_protocol():
    text = f"{{name: short, variables: [{TIME_LIMIT}], odd_episodes: [{TIME_LIMIT}]}}"
    scores = evaluate_protocols(
        lambda _: 0, "MountainCar-v0", protocols=[yaml.safe_load(text)], episodes=2, progress=False
    )
    assert list(scores["short"].returns) == [-3, -3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("variables: [action_noise, on]", "not True. YAML reads"),
        ("variables: [{name: no, a: [0, 1]}]", "not False. YAML reads"),
        ("stages: off", "not False. YAML reads"),
        ("stages: {variables: [yes]}", "not True. YAML reads"),
        ("variables: {name: dummy_value, a: {choice: [low, off]}}", "mixes booleans and strings"),
        ("variables: {name: dummy_value, a: {choice: [on, off]}}", "its default is 'off'"),
        (
            "variables: {name: dummy_value, a: {choice: ['on', 'off']}, default: off}",
            "must be a string",
        ),
        ("variables: {name: dummy_value, a: [0, 1], on: X, 'on': Y}", "'on' at most once"),
        ("variables: [null]", "A variable must be .* not None"),
        ("stages: [action_noise, null]", "A stage must be .* not None"),
        ("variables: {name: , a: [0, 1]}", "name must be .* not None"),
        ("variables: {name: dummy_value}", "a must be .* not None"),
        ("variables: {name: dummy_value, a: [0, 1], when: }", "when must be .* not None"),
        ("stages: {space: }", "space must be .* not None"),
    ],
)
def test_ambiguous_boolean_or_empty_value_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        make_string_knob_env(**yaml.safe_load(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [("name: no", "not False. YAML reads"), ("{name: p, variables: }", "not None")],
)
def test_protocol_rejects_a_boolean_name_and_empty_variables(text, message):
    with pytest.raises(ValueError, match=message):
        Protocol(**yaml.safe_load(text))


def test_boolean_choices_and_empty_optional_fields_are_accepted():
    text = "variables: {name: dummy_value, a: {choice: [on, off]}, b: , default: , on: }"
    env = InterventionCurriculum(Counter(), **yaml.safe_load(text))
    assert {env.reset(seed=seed)[1]["intervention"]["dummy_value"] for seed in range(20)} == {
        True,
        False,
    }


def test_default_named_none_is_restored_if_it_is_a_choice():
    variable = Variable("dummy_value", {"choice": ["none", "low"]}, default="none")
    env = make_string_knob_env(stages=Stage(variable, stop=1))
    env.reset(), env.step(0), env.reset()
    assert env.unwrapped.dummy_value == "none"
