import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from effectwrap import (
    ControlledEffectBonus,
    InterventionCurriculum,
    Stage,
    Variable,
    freeze,
    load,
    make,
    save,
)
from tests.toys import Counter, Walker

KNOB = Variable("dummy_value", a=(1, 2), b=(3, 4))


def run_episodes(env, count):
    """Return each episode's reported values, and the actual `dummy_value` after its first step."""
    results = []
    for _ in range(count):
        _, info = env.reset()
        env.step(0)
        results.append((info["intervention"], env.unwrapped.dummy_value))
    return results


def test_cartpole_derived_quantities_are_updated():
    env = InterventionCurriculum(make("CartPole-v1"))
    values = env.reset(seed=0)[1]["intervention"]
    assert env.unwrapped.total_mass == values["masscart"] + values["masspole"]
    assert env.unwrapped.polemass_length == values["masspole"] * values["length"]


def test_stages_follow_their_schedule_and_restore_defaults():
    stages = [Stage("dummy_value", start=1, stop=3), Stage("dummy_value", "B", start=4, every=2)]
    results = run_episodes(InterventionCurriculum(Counter(), stages, variables=[KNOB]), 7)
    assert [int(dummy_value) for _, dummy_value in results] == [0, 1, 1, 0, 3, 0, 3]
    assert all(
        values == ({"dummy_value": dummy_value} if dummy_value else {})
        for values, dummy_value in results
    )


def test_intervention_is_applied_both_before_and_after_reset():
    class KnobResettingCounter(Counter):
        def reset(self, **kwargs):
            self.knob_during_reset, self.dummy_value = self.dummy_value, 0.0
            return super().reset(**kwargs)

    env = InterventionCurriculum(KnobResettingCounter(), variables=[KNOB])
    value = env.reset()[1]["intervention"]["dummy_value"]
    assert env.unwrapped.dummy_value == env.unwrapped.knob_during_reset == value


@pytest.mark.parametrize("bonus_outside", [False, True])
def test_mid_episode_intervention_recurs_each_episode_and_cen_skips_its_transition(bonus_outside):
    def build_curriculum(env):
        return InterventionCurriculum(env, Stage(KNOB, step=2))

    if bonus_outside:
        env = bonus = ControlledEffectBonus(build_curriculum(Counter(lengths=[4])))
    else:
        env = build_curriculum(bonus := ControlledEffectBonus(Counter(lengths=[4])))
    for _ in range(2):
        assert env.reset()[1]["intervention"] == {}
        assert env.unwrapped.dummy_value == 0
        infos = [env.step(0)[4] for _ in range(4)]
        assert [info.get("intervention") for info in infos] == [
            None,
            None,
            {"dummy_value": env.unwrapped.dummy_value},
            None,
        ]
    assert bonus.component.learner.transitions == 6


def test_apply_receives_the_unwrapped_env_and_a_vector_value():
    applied = []
    wind = Variable(
        "wind", ([0, 10], [1, 11]), apply=lambda env, v: applied.append((env, v)), when="after"
    )
    env = InterventionCurriculum(Counter(), Stage(wind, stop=1))
    (first, _), (second, _) = run_episodes(env, 2)
    assert applied[0][0] is env.unwrapped
    assert applied[0][1].astype(int).tolist() == [0, 10]
    # Without a default, the last value persists and is still reported.
    assert first["wind"].tolist() == second["wind"].tolist() == applied[0][1].tolist()


def test_env_can_declare_causal_variables():
    env = Counter()
    env.causal_variables = [KNOB]
    assert set(InterventionCurriculum(env).reset()[1]["intervention"]) == {"dummy_value"}


def test_samples_depend_on_constructor_seed_and_reset_seed():
    def sample_reset_info(seed=None, reset_seed=None):
        return InterventionCurriculum(make("Pendulum-v1"), seed=seed).reset(seed=reset_seed)[1]

    assert sample_reset_info(1) == sample_reset_info(1) != sample_reset_info(2)
    assert sample_reset_info(None, 1) == sample_reset_info(None, 1) != sample_reset_info(None, 2)
    assert sample_reset_info(1, 1) != sample_reset_info(2, 1)
    assert sample_reset_info() != sample_reset_info()


def test_samples_are_independent_of_the_env_rng():
    env = InterventionCurriculum(make("Pendulum-v1"))
    pairs = [
        (env.reset(seed=seed)[1]["intervention"]["m"], env.unwrapped.state[0])
        for seed in range(200)
    ]
    assert abs(np.corrcoef(np.transpose(pairs))[0, 1]) < 0.2


def test_frozen_curriculum_keeps_its_stage_and_still_intervenes():
    env = InterventionCurriculum(Counter(), [Stage(KNOB, stop=2), Stage(KNOB, "B", start=2)])
    run_episodes(env, 1)
    freeze(env)
    knobs = [dummy_value for _, dummy_value in run_episodes(env, 4)]
    assert {int(dummy_value) for dummy_value in knobs} == {1}
    assert len(set(knobs)) == 4


def test_frozen_curriculum_keeps_its_every_interval():
    env = InterventionCurriculum(Counter(), Stage(KNOB, every=2))
    run_episodes(env, 1)
    freeze(env)
    assert [int(dummy_value) for _, dummy_value in run_episodes(env, 4)] == [0, 1, 0, 1]


def test_checkpoint_resumes_progress_and_decorrelates_envs_that_share_it(tmp_path):
    def build_curriculum():
        return InterventionCurriculum(Counter(), Stage(KNOB, start=3))

    env, resumed, venv = build_curriculum(), build_curriculum(), DummyVecEnv([build_curriculum] * 2)
    run_episodes(env, 3)
    save(env, tmp_path / "state")
    load(resumed, tmp_path / "state")
    load(venv, tmp_path / "state")
    venv.reset()
    assert run_episodes(resumed, 2) == run_episodes(env, 2)
    assert 1 <= min(knobs := venv.get_attr("dummy_value")) < max(knobs)


def test_set_stages_applies_in_subprocesses_at_the_next_reset():
    venv = SubprocVecEnv(
        [lambda: InterventionCurriculum(Counter(lengths=[1]), variables=[KNOB])] * 2, "fork"
    )
    venv.reset()
    venv.env_method("set_stages", Stage(space="B"))
    venv.step(np.zeros(2, int))
    assert all(3 <= dummy_value <= 4 for dummy_value in venv.get_attr("dummy_value"))
    venv.close()


def test_yaml_and_env_spec_give_the_same_samples():
    yaml_settings = yaml.safe_load(
        "{variables: [{name: max_torque, a: [1e0, 2], b: [2, 3]}, M], seed: '3',"
        " stages: [{space: b, stop: 1e3}]}"
    )
    variables = [Variable("max_torque", (1, 2), (2, 3)), "m"]
    python_env = InterventionCurriculum(
        make("Pendulum-v1"), [Stage(space="B", stop=1000)], variables=variables, seed=3
    )
    from_spec = gym.make(EnvSpec.from_json(python_env.spec.to_json()))
    expected = python_env.reset()[1]
    assert set(expected["intervention"]) == {"max_torque", "m"}
    assert InterventionCurriculum(make("Pendulum-v1"), **yaml_settings).reset()[1] == expected
    assert from_spec.reset()[1] == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: InterventionCurriculum(Walker()),
            r'(?s)no variables.*variables=\[Variable\("mass"',
        ),
        (lambda: InterventionCurriculum(make("CartPole-v1"), Stage("lenght")), "mean 'length'"),
        (
            lambda: InterventionCurriculum(Walker(), variables=[Variable("sped", (0, 1))]),
            "mean 'speed'",
        ),
        (
            lambda: InterventionCurriculum(Walker(), Stage(Variable("speed", (0, 1)), "B")),
            "no space B",
        ),
        (lambda: InterventionCurriculum(Counter(), variables=[KNOB, KNOB]), "must be unique"),
        (lambda: Variable("x", (2, 1)), "low <= high"),
        (lambda: Variable("x", (0, float("nan"))), "finite"),
        (lambda: Variable("x", 3), "must be a non-empty list"),
        (lambda: Stage(space="C"), "one of 'A', 'B'"),
        (lambda: Stage(start=5, stop=5), "stop must be an integer of at least 6"),
    ],
)
def test_invalid_variable_or_stage_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_group_names_resolve_to_their_variables():
    declared = Variable("max_speed", a=(4, 8))
    env = InterventionCurriculum(make("Pendulum-v1"), "Everything", variables=declared)
    assert set(env.reset()[1]["intervention"]) == {"m", "l", "g", "max_speed"}
    env.set_stages("none")
    assert env.reset()[1]["intervention"] == {}
    with pytest.raises(ValueError, match="'None' is ambiguous"):
        env.set_stages({"variables": "None"})
