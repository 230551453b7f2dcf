"""Distributions, timing, delay and noise, options, and variables on wrappers."""

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from effectwrap import (
    CausalRepWrapper,
    InterventionCurriculum,
    Stage,
    Variable,
    check_variables,
    make,
)
from tests.toys import Counter, Noise, Walker

DISTRIBUTIONS = [
    ({"loguniform": ["1e-3", 10]}, stats.loguniform(1e-3, 10)),
    ({"Log-Uniform": (1, 2)}, stats.loguniform(1, 2)),
    ({"normal": [3, 0.5]}, stats.norm(3, 0.5)),
    ({"uniform": [1, 3]}, stats.uniform(1, 2)),
    (stats.beta(2, 5), stats.beta(2, 5)),
]


@pytest.mark.parametrize(("spec", "reference"), DISTRIBUTIONS)
def test_samples_and_quantiles_match_the_reference_distribution(spec, reference):
    variable, rng = Variable("x", spec), np.random.default_rng(0)
    assert (
        stats.kstest([variable.sample("A", rng) for _ in range(500)], reference.cdf).pvalue > 0.01
    )
    assert variable.quantile("A", 0.3) == pytest.approx(reference.ppf(0.3))
    assert variable.cdf("A", reference.ppf(0.8)) == pytest.approx(0.8)
    assert np.isfinite([variable.quantile("A", u) for u in (0, 1)]).all()


@pytest.mark.parametrize(
    ("spec", "whole", "values"),
    [
        ({"choice": [3, "1", 2]}, False, {1, 2, 3}),
        ({"choice": ["1e-1", 0.5]}, False, {0.1, 0.5}),
        ({"choice": ["ice", "sand"]}, False, {"ice", "sand"}),
        (stats.randint(0, 3), False, {0, 1, 2}),
        ({"loguniform": [1, 3]}, True, {1, 2, 3}),
    ],
)
def test_discrete_values_keep_their_type(spec, whole, values):
    env = InterventionCurriculum(Counter(), variables=Variable("dummy_value", spec, whole=whole))
    samples = [env.reset(seed=seed)[1]["intervention"]["dummy_value"] for seed in range(40)]
    assert set(samples) == values and env.unwrapped.dummy_value == samples[-1]
    assert set(map(type, samples)) == set(map(type, values))


def test_integer_default_is_restored_as_an_integer():
    applied_values = []
    delay = Variable(
        "delay", (1, 3), apply=lambda _, v: applied_values.append(v), default=0, whole=True
    )
    env = InterventionCurriculum(Counter(), Stage(delay, stop=1))
    env.reset(), env.step(0), env.reset()
    assert applied_values[-1] == 0 and set(map(type, applied_values)) == {int}


def test_yaml_and_env_spec_give_the_same_samples_as_python():
    yaml_settings = yaml.safe_load(
        """
        variables: [{name: M, a: {LogUniform: [5e-1, 2]}}, {name: g, a: {normal: [10, 1]}}]
        stages:
          - variables: m, g
          - {variables: Action_Noise, step: [1, 3], repeat: '4', duration: 2}
        """
    )
    variables = [Variable("m", {"loguniform": (0.5, 2)}), Variable("g", {"normal": (10, 1)})]
    stages = [Stage(["m", "g"]), Stage("action_noise", step=(1, 3), repeat=4, duration=2)]
    python_env = InterventionCurriculum(make("Pendulum-v1"), stages, variables=variables)
    from_spec = gym.make(EnvSpec.from_json(python_env.spec.to_json()))
    infos = [
        [env.reset(seed=0)[1], *(env.step(np.ones(1))[4] for _ in range(9))]
        for env in (
            python_env,
            from_spec,
            InterventionCurriculum(make("Pendulum-v1"), **yaml_settings),
        )
    ]
    assert infos[0] == infos[1] == infos[2]
    comma_separated_env = InterventionCurriculum(
        make("Pendulum-v1"), **yaml.safe_load("variables: m, g")
    )
    assert set(comma_separated_env.reset()[1]["intervention"]) == {"m", "g"}


def build_knob(value):
    return Variable("dummy_value", (value, value))


def collect_knob_values(stages, steps=10, seed=0):
    env = InterventionCurriculum(Counter(lengths=[99]), stages)
    reported, applied_values = env.reset(seed=seed)[1]["intervention"].get("dummy_value", 0), []
    for _ in range(steps):
        reported = env.step(0)[4].get("intervention", {}).get("dummy_value", reported)
        assert reported == env.unwrapped.dummy_value
        applied_values.append(reported)
    return applied_values


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (Stage(build_knob(1), duration=2), "1100000000"),
        (Stage(build_knob(1), step=1, repeat=4, duration=2), "0110011001"),
        ([Stage(build_knob(2), step=3, duration=2), Stage(build_knob(1))], "1112211111"),
        ([Stage(build_knob(1)), Stage(build_knob(2), duration=3)], "2221111111"),
        (
            [Stage(build_knob(1), step=1, duration=3), Stage(build_knob(2), step=2, duration=5)],
            "0122222000",
        ),
        (Stage(build_knob(1), step=2, repeat=2, duration=5), "0011111111"),
    ],
)
def test_step_repeat_and_duration_determine_the_active_value(stages, expected):
    assert "".join(str(int(value)) for value in collect_knob_values(stages)) == expected


def test_step_ranges_are_inclusive_and_repeat_resamples():
    runs = [
        collect_knob_values(Stage(build_knob(1), step=(0, 3), duration=(1, 2)), seed=seed)
        for seed in range(60)
    ]
    assert {run.index(1) for run in runs} == {0, 1, 2, 3}
    assert {sum(run) for run in runs} == {1, 2}
    assert len(set(collect_knob_values(Stage(Variable("dummy_value", (1, 2)), repeat=2)))) == 5


def test_vector_env_info_matches_each_applied_value():
    variables = [Variable("max_speed", (1, 2)), Variable("g", {"choice": [1, 0.5]})]
    stage = Stage(variables, step=(1, 2), repeat=(2, 3), duration=1)
    envs = gym.vector.SyncVectorEnv(
        [lambda: InterventionCurriculum(make("Pendulum-v1"), stage)] * 4
    )
    envs.reset(seed=0)
    for _ in range(20):
        values = envs.step(np.zeros((4, 1)))[4].get("intervention", {})
        for name in values.keys() & {"max_speed", "g"}:
            changed = values[f"_{name}"]
            assert values[name][changed].tolist() == np.array(envs.get_attr(name))[changed].tolist()


class Recorder(gym.Wrapper):
    def reset(self, **keywords):
        self.actions = []
        return self.env.reset(**keywords)

    def step(self, action):
        self.actions.append(np.array(action))
        return self.env.step(action)


ACTIONS = [
    (spaces.Discrete(4, start=2), 2),
    (spaces.MultiDiscrete([3, 4]), [0, 0]),
    (spaces.MultiBinary(2), [0, 0]),
    (spaces.Box(np.float32([-1, 2]), np.float32([1, 3])), [0, 2]),
]


@given(st.sampled_from(ACTIONS), st.integers(0, 4))
def test_action_delay_pads_with_neutral_actions(case, delay):
    space, neutral = case
    recorder = Recorder(Noise(action_space=space, length=99))
    env = InterventionCurriculum(recorder, variables=Variable("action_delay", (delay, delay)))
    for _ in range(2):
        assert env.reset()[1]["intervention"] == {"action_delay": delay}
        actions = [space.sample() for _ in range(6)]
        for action in actions:
            env.step(action)
        np.testing.assert_array_equal(recorder.actions, [*[neutral] * delay, *actions][:6])


def test_action_noise_is_a_standard_deviation_or_a_random_action_probability():
    def collect_executed_actions(space, action, noise):
        recorder = Recorder(Noise(action_space=space, length=9999))
        env = InterventionCurriculum(recorder, variables=Variable("action_noise", (noise, noise)))
        env.reset(seed=0)
        for _ in range(1000):
            env.step(action)
        assert all(executed in space for executed in recorder.actions)
        return np.array(recorder.actions)

    noisy = collect_executed_actions(spaces.Box(-1, 1, (2,)), np.float32([0, 1]), 0.1)
    assert (noisy[:, 0].std(), (noisy[:, 1] == 1).mean()) == pytest.approx((0.1, 0.5), rel=0.1)
    for space, action in (ACTIONS[0], (spaces.MultiDiscrete([4, 4]), np.zeros(2, int))):
        assert (collect_executed_actions(space, action, 0.4) != action).mean() == pytest.approx(
            0.3, abs=0.04
        )


def test_observation_noise_affects_only_box_subspaces():
    image, vector = spaces.Box(0, 255, (30, 30), np.uint8), spaces.Box(-np.inf, np.inf, (900,))
    space = spaces.Dict(a=image, b=spaces.Tuple([vector, spaces.Discrete(9)]))
    noise = Variable("observation_noise", (3, 3))
    clean, noisy = Noise(space), InterventionCurriculum(Noise(space), variables=noise)
    for call in (lambda env: env.reset(seed=0), lambda env: env.step(0)):
        expected, actual = call(clean)[0], call(noisy)[0]
        assert actual in space and actual["b"][1] == expected["b"][1]
        errors = actual["a"].astype(int) - expected["a"], actual["b"][0] - expected["b"][0]
        assert [error.std() for error in errors] == pytest.approx([3, 3], rel=0.1)


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5", "KeyDoor", "Reaching"])
def test_delay_and_noise_are_available_for_any_env_and_sampled_only_when_named(name):
    signals = ["action_delay", "action_noise", "observation_noise"]
    samples = InterventionCurriculum(make(name), "everything").reset(seed=0)[1]["intervention"]
    assert not samples.keys() & signals
    assert check_variables(name, signals, steps=40) == []


class Gain(gym.ObservationWrapper):
    gain = 1.0

    def observation(self, observation):
        return observation * self.gain


@pytest.mark.parametrize("on", [Gain, "gain", None])
def test_variable_can_target_a_wrapper(on):
    wrapper, variable = Gain(Counter(identity=1)), Variable("gain", (2, 3), on=on)
    if on is None:
        wrapper.causal_variables = [variable]
    env = InterventionCurriculum(gym.Wrapper(wrapper), Stage(stop=1), variables=on and variable)
    observation, info = env.reset()
    assert observation[0] == pytest.approx(info["intervention"]["gain"])
    env.step(0)
    assert env.reset()[0][0] == 1


def test_reset_options_set_any_variable_for_one_episode():
    env = InterventionCurriculum(make("Pendulum-v1"), "m, l")
    overrides = {"M": "2", "g": 3, "action_delay": 1}
    options = {"intervention": overrides, "x_init": 0, "y_init": 0}
    observation, info = env.reset(options=options)
    assert info["intervention"] == {"m": 2, "g": 3, "action_delay": 1, "l": env.unwrapped.l}
    assert (env.unwrapped.m, env.unwrapped.g, observation.tolist()) == (2, 3, [1, 0, 0])
    assert env.step(np.ones(1))[0][2] == 0 and options["intervention"] is overrides
    assert set(env.reset()[1]["intervention"]) == {"m", "l"} and env.unwrapped.g == 10


def test_causalworld_joint_offsets_and_finger_strength_affect_only_their_joints():
    def measure_joint_positions(**values):
        env = InterventionCurriculum(make("Reaching"), "none")
        env.reset(seed=0, options={"intervention": values})
        return [env.step(np.array([0.2, 0.4, -0.3] * 3))[0][1:10] for _ in range(80)][-1]

    nominal_positions = measure_joint_positions()
    offset_deltas = measure_joint_positions(joint_offsets=[0.1] + [0] * 8) - nominal_positions
    assert (
        offset_deltas[0] == pytest.approx(0.1 / (2.57 / 2), rel=0.2) and not offset_deltas[3:].any()
    )
    strength_deltas = measure_joint_positions(finger_strength=[1, 0, 1]) - nominal_positions
    assert (
        np.abs(strength_deltas[3:6]).max() > 0.1
        and np.abs(strength_deltas[[0, 1, 2, 6, 7, 8]]).max() < 1e-3
    )


def test_causalworld_default_is_restored_after_the_duration():
    env = InterventionCurriculum(
        make("Pushing"), Stage("block_mass, finger_strength", step=1, duration=1)
    )
    env.reset(seed=0)
    *_, (*_, info) = [env.step(np.zeros(9)) for _ in range(3)]
    assert info["intervention"]["block_mass"] == 0.02
    assert info["intervention"]["finger_strength"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="no default to restore"):
        env.set_stages(Stage("block_position", duration=1))


def test_check_variables_returns_the_ineffective_variables():
    unused = Variable("unused", (0, 1), apply=lambda env, value: None)
    env = InterventionCurriculum(
        Walker(), [Stage(Variable("speed", (2, 2)), step=9), Stage(unused)]
    )
    assert check_variables(CausalRepWrapper(env)) == ["unused"]
    names = "block_color, block_position, gravity"
    assert check_variables("Pushing", names, episodes=1, steps=20) == ["block_color"]
    unseeded = gym.wrappers.TransformReward(Walker(), lambda _: np.random.default_rng().random())
    with pytest.raises(ValueError, match="two different episodes"):
        check_variables(unseeded, "action_noise")


def defer_curriculum(env, variable):
    return lambda: InterventionCurriculum(env(), variables=variable)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Variable("x", {"normel": [0, 1]}), "Did you mean 'normal'"),
        (lambda: Variable("x", {"normal": [0, -1]}), "std at least 0"),
        (lambda: Variable("x", {"loguniform": [0, 1]}), "above 0"),
        (lambda: Variable("x", {"choice": []}), "non-empty"),
        (lambda: Variable("x", stats.norm), "frozen"),
        (lambda: Variable("x", stats.norm(0, -1)), "invalid parameters"),
        (lambda: Stage(step=(5, 2)), "low <= high"),
        (lambda: Stage(duration=0), "at least 1"),
        (defer_curriculum(lambda: make("Pendulum-v1"), Variable("l", (0, 1))), "above 0"),
        (
            defer_curriculum(lambda: make("Pendulum-v1"), Variable("m", ([1, 1], [2, 2]))),
            "one number",
        ),
        (defer_curriculum(lambda: make("Pushing"), Variable("block_mass", (-1, 1))), "at least"),
        (defer_curriculum(Walker, Variable("action_noise", (0, 2))), "at most 1"),
        (defer_curriculum(Walker, Variable("action_delay", (0, 1.5))), "integer"),
        (
            defer_curriculum(lambda: gym.make("FrozenLake-v1"), "observation_noise"),
            "does not support",
        ),
        (
            defer_curriculum(lambda: CausalRepWrapper(Walker()), "action_delay"),
            "inside that wrapper",
        ),
        (defer_curriculum(lambda: Gain(Walker()), Variable("gain", (0, 1))), "pass on=Gain"),
        (defer_curriculum(Walker, Variable("gain", (0, 1), on=Gain)), "layers are: Walker"),
        (
            lambda: defer_curriculum(lambda: make("Pendulum-v1"), "m")().reset(
                options={"intervention": {"q": 1}}
            ),
            "no variable 'q'",
        ),
    ],
)
def test_invalid_distribution_timing_or_target_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_values_keep_the_dtype_of_a_discrete_scipy_distribution():
    assert type(Variable("n", stats.randint(2, 5)).clean(3.0)) is int
    variable = Variable("x", stats.rv_discrete(values=([0.5, 1.5], [0.5, 0.5]))())
    rng = np.random.default_rng(0)
    assert {variable.sample("A", rng) for _ in range(20)} == {0.5, 1.5}


def test_noise_is_unbiased_where_the_declared_bounds_are_wrong():
    space = spaces.Box(-1, 1, (2,))
    env = gym.wrappers.TransformObservation(Walker(), lambda _: np.float32([1, 3]), space)
    env = InterventionCurriculum(env, variables=[Variable("observation_noise", a=(0.1, 0.1))])
    observations = np.array([env.reset(seed=seed)[0] for seed in range(400)])
    assert observations[:, 0].max() == 1
    assert observations[:, 1].mean() == pytest.approx(3, abs=0.015)
