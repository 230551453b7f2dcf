import pickle
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import (
    CausalRepWrapper,
    CheckpointError,
    ControlledEffectBonus,
    InterventionCurriculum,
    Variable,
    freeze,
    load,
    make,
    save,
)
from effectwrap.causalcf.encoders.base import EncoderOptions
from effectwrap.checkpoint.files import write_checkpoint
from effectwrap.evaluation import probe_variables, what_if
from effectwrap.evaluation.representation.probes import _cross_validate
from effectwrap.interventions.joint import INTERVENED
from effectwrap.sb3 import VecCausalRep
from tests.toys import (
    FAST_SETTINGS,
    Noise,
    Walker,
    get_weights,
    run_random_steps,
    run_random_vec_steps,
    snapshot_state,
)

SMALL = {"width": 32, "size": 4, "context": 16, "horizon": 4, "train_every": 32}
SLIDER_SETTINGS = SMALL | {"size": 8}


class Slider(gym.Env):
    """Adds `gain * action` to the first feature. The second is constant within an episode."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.t = self.np_random.normal(size=2).astype(np.float32), 0
        return self.state.copy(), {}

    def step(self, action):
        self.state[0] += self.gain * action[0]
        self.t += 1
        return self.state.copy(), 0.0, False, self.t == 30, {}


def randomize_gain(env):
    return InterventionCurriculum(env, variables=[Variable("gain", (-2, 2))])


@pytest.fixture(scope="module")
def slider():
    env = CausalRepWrapper(randomize_gain(Slider()), SLIDER_SETTINGS)
    run_random_steps(env, 4000)
    freeze(env)
    return env


@pytest.mark.slow
def test_hidden_variable_is_linearly_decodable_from_representation(slider):
    rows = [
        (*run_random_steps(slider, 20, seed)[-1][0][2:], 1, slider.unwrapped.gain)
        for seed in range(120)
    ]
    train, test = np.split(np.array(rows), 2)
    probe = np.linalg.lstsq(train[:, :-1], train[:, -1], rcond=1e-3)[0]
    assert np.square(test[:, :-1] @ probe - test[:, -1]).mean() < 0.15 * test[:, -1].var()


def test_probe_decodes_only_variables_that_affect_dynamics(slider, tmp_path):
    unused = Variable("$unused$", (0, 1), apply=lambda env, value: None, whole=True)
    before = snapshot_state(slider)
    report = probe_variables(slider, variables=["gain", unused], steps=["30", 1], episodes=150)
    assert snapshot_state(slider) == before
    first, last = report.r2()["gain"]
    assert last > 0.85
    assert report.r2(untrained=True)["gain"][0] < first - 0.3
    assert max(report.r2()["$unused$"]) < 0.1
    assert list(report.accuracy()) == ["$unused$"] and max(report.accuracy()["$unused$"]) < 0.65
    assert f"{last:.2f}" in str(report).splitlines()[1]
    low, high = report.intervals()["gain"][1]
    assert last - 0.1 < low < last < high < 1
    report.plot(tmp_path / "probe.png")
    assert (tmp_path / "probe.png").stat().st_size > 10_000


class DisplacedSlider(Slider):
    """Jumps at its second step, which it reports as an intervention."""

    def step(self, action):
        self.state[0] += 50 * (self.t == 1)
        *result, _ = super().step(action)
        return *result, {INTERVENED: True} if self.t == 2 else {}


def test_probe_skips_intervened_steps_as_the_wrapper_does(slider):
    def record_representation(observation):
        observed.append(observation[2:])
        return np.ones(1, np.float32)

    observed, task = [], randomize_gain(DisplacedSlider())
    options = {"steps": [3, 4], "episodes": 20, "trained": slider, "progress": False}
    estimates = probe_variables(task, record_representation, **options).readings["gain"][0]
    expected = _cross_validate(np.array(observed[3::4], float), estimates.truth)
    np.testing.assert_allclose(estimates.trained, expected, atol=1e-2)


def test_probe_rejects_invalid_arguments(slider):
    with pytest.raises(ValueError, match="no CausalRepWrapper"):
        probe_variables("Pendulum-v1")
    with pytest.raises(ValueError, match="No variable varied"):
        probe_variables(slider, variables="none", episodes=20)
    with pytest.raises(ValueError, match="2 GiB"):
        probe_variables(slider, episodes=10**9)


@pytest.mark.slow
def test_what_if_matches_simulator_from_altered_state(slider, tmp_path):
    def set_position(env):
        env.state[0] = 1
        return env.state.copy()

    past, action_sequences = (
        [[0.8], [-0.9]] * 5,
        {"forward": [[1.0]] * 4, "backward": [[-1.0]] * 40},
    )
    gain = slider.reset(seed=4)[1]["intervention"]["gain"]
    futures = what_if(slider, action_sequences, past=past, seed=4, alter=set_position)
    assert slider.unwrapped.t == 0 and abs(gain) > 0.5
    np.testing.assert_allclose(
        futures.actual["forward"][:, 0], 1 + gain * np.arange(1, 5), atol=1e-5
    )
    assert len(futures.actual["backward"]) == 20
    for label in action_sequences:
        error = futures.predicted[label][3, 0] - futures.actual[label][3, 0]
        assert abs(error) < 0.4 * 4 * abs(gain)
    assert len(futures.plot(tmp_path / "futures.png").axes) == 2
    with pytest.raises(ValueError, match="ended at step 30"):
        what_if(slider, action_sequences, past=past * 3)
    with pytest.raises(ValueError, match="must return the observation"):
        what_if(slider, action_sequences, alter=lambda env: None)


@pytest.mark.slow
def test_what_if_error_bands_cover_actual_values_and_narrow_with_history(slider):
    action_sequences, past = {"forward": [[1.0]] * 4}, [[0.8], [-0.9]] * 5
    prior_errors = what_if(slider, action_sequences).errors["forward"]
    informed = [
        what_if(slider, action_sequences, past=past, seed=100 * seed, repeats=10)
        for seed in range(8)
    ]
    assert informed[0].errors["forward"][-1, 0] < prior_errors[-1, 0] / 3
    is_covered = [
        abs(futures.predicted["forward"] - futures.actual["forward"])[-1, 0]
        <= futures.errors["forward"][-1, 0]
        for futures in informed
    ]
    assert sum(is_covered) >= 6
    overrun_errors = what_if(slider, {"forward": [[1.0]] * 32}, repeats=2).errors["forward"]
    assert np.isnan(overrun_errors).any(1).tolist() == [False] * 30 + [True] * 2


@pytest.mark.parametrize(
    ("name", "options", "index", "expected"),
    [
        ("Pendulum-v1", {}, 2, "angular velocity"),
        ("Hopper-v5", {}, 10, "foot_joint velocity"),
        ("Ant-v5", {}, 5, "hip_1 position"),
        ("Pushing", {}, 33, "tool block cartesian position 1"),
        ("Reacher-v5", {}, 3, "observation[3]"),
        ("KeyDoor", {"observation": "pixels"}, 4, "observation, cosine 0, 1 of channel 1"),
    ],
)
def test_what_if_labels_features(name, options, index, expected):
    run_random_steps(env := CausalRepWrapper(make(name, **options), FAST_SETTINGS), 8)
    futures = what_if(env, {"any": [env.action_space.sample()]}, repeats=0)
    assert futures.names[index] == expected
    assert futures.plot(features=[expected.upper(), 0]).axes[0].get_title() == expected


@pytest.mark.slow
def test_product_of_strong_cause_and_state_is_linearly_decodable(slider):
    def compute_unexplained_variance(env):
        rows = [
            (*run_random_steps(env, 4, seed)[-1][0], 1, env.unwrapped.gain) for seed in range(100)
        ]
        inputs, gains = np.array(rows)[:, :-1], np.array(rows)[:, -1]
        target = np.tanh(gains * inputs[:, 1])
        coefficients = np.linalg.lstsq(inputs, target, rcond=1e-4)[0]
        return np.var(inputs @ coefficients - target) / target.var()

    assert compute_unexplained_variance(slider) < 0.25
    # Without products, the causes still depend on the state, to a degree that varies by seed.
    baseline_variances = []
    for seed in range(3):
        baseline = CausalRepWrapper(randomize_gain(Slider()), SMALL, products=0, seed=seed)
        run_random_steps(baseline, 1000, seed)
        baseline_variances.append(compute_unexplained_variance(baseline))
    assert np.mean(baseline_variances) > 0.4


def test_checkpoint_overrides_products_and_drift_settings(slider, tmp_path):
    save(slider, path := tmp_path / "slider")
    overrides = {"products": 0, "drift": 0, "seed": 5, "checkpoint": path, "frozen": True}
    loaded = CausalRepWrapper(randomize_gain(Slider()), SLIDER_SETTINGS | overrides)
    np.testing.assert_array_equal(
        run_random_steps(loaded, 28)[-1][0], run_random_steps(slider, 28)[-1][0]
    )
    envs = [CausalRepWrapper(Slider(), FAST_SETTINGS, drift=drift) for drift in (0, 0.1)]
    assert (
        run_random_steps(envs[0], 25)[-1][0].tolist()
        != run_random_steps(envs[1], 25)[-1][0].tolist()
    )
    assert envs[0].component.identity != envs[1].component.identity


def test_older_format_keeps_wide_skip_connection_and_outputs(tmp_path):
    def build_env():
        return CausalRepWrapper(
            Noise(spaces.Box(-1, 1, (300,))), FAST_SETTINGS, products=0, drift=0
        )

    old, new = build_env(), build_env()
    old.component.learner.reinitialize_network(1, EncoderOptions(300, 0, False, 0))
    run_random_steps(old, 20)
    stored = old.component.state_dict()
    del stored.description["direct"]
    arrays = {name: a for name, a in stored.arrays.items() if not name.startswith("readout.")}
    write_checkpoint(tmp_path / "old", {"causalcf": [replace(stored, arrays=arrays, version=1)]})
    load(new, tmp_path / "old")
    assert new.component.identity == old.component.identity
    freeze(old), freeze(new)
    np.testing.assert_array_equal(run_random_steps(new, 5)[-1][0], run_random_steps(old, 5)[-1][0])
    with pytest.raises(CheckpointError, match="Pass size=16"):
        load(CausalRepWrapper(new.env, FAST_SETTINGS, size=4), tmp_path / "old")


def test_weight_count_is_linear_in_features_and_pickle_omits_unused_replay():
    narrow, wide = (CausalRepWrapper(Noise(spaces.Box(-1, 1, (n,)))) for n in (400, 4000))
    assert len(get_weights(wide)) < 10 * len(get_weights(narrow))
    run_random_steps(
        env := CausalRepWrapper(ControlledEffectBonus(make("CartPole-v1"), blame="none")), 40
    )
    assert len(pickle.dumps(env)) < 40 * 2**20


def test_vec_env_representation_and_forecast_match_single_env(slider, tmp_path):
    save(slider, path := tmp_path / "slider")

    def build_env(length):
        return randomize_gain(TimeLimit(Slider(), length))

    lengths, actions = (19, 30), np.random.default_rng(0).uniform(-1, 1, (29, 2, 1))
    settings = SLIDER_SETTINGS | {"checkpoint": path, "frozen": True}
    venv = VecCausalRep(DummyVecEnv([partial(build_env, n) for n in lengths]), settings)
    venv.seed(0), venv.reset(), slider.reset(seed=1)
    for action in actions:
        np.testing.assert_allclose(venv.step(action)[0][1], slider.step(action[1])[0], atol=2e-3)
    np.testing.assert_allclose(venv.predict([[1]], env=1), slider.predict([[1]]), atol=2e-3)


def test_forecast_error_is_below_persistence_baseline(slider):
    errors, persistence_errors = [], []
    for seed in range(20):
        start = run_random_steps(slider, 20, seed)[-1][0][:2]
        actions = [slider.action_space.sample() for _ in range(4)]
        before = snapshot_state(slider)
        forecast = slider.predict(actions)
        assert snapshot_state(slider) == before
        actual = np.array([slider.step(action)[0][:2] for action in actions])
        errors.append(np.square(forecast - actual).mean(0))
        persistence_errors.append(np.square(start - actual).mean(0))
    moving_error, constant_error = np.mean(errors, 0)
    assert moving_error < 0.25 * np.mean(persistence_errors, 0)[0]
    assert constant_error < 1e-4


def test_representation_starts_at_zero_stays_bounded_and_converges(slider):
    slider.action_space.seed(0)
    first, _ = slider.reset(seed=0)
    oscillation = [sign * a for a in np.linspace(0.2, 1, 5) for sign in (1, -1)]
    later = [slider.step([action])[0] for action in oscillation * 60]
    representations = np.array([first, *later])[:, 2:]
    # The first values are shifts; the last are products with the state.
    changes = np.abs(np.diff(representations[:, :2], axis=0)).max(1)
    assert not representations[0].any()
    out_of_distribution = [slider.step([1.0])[0][2:] for _ in range(300)]
    assert 0 < np.abs([*representations, *out_of_distribution]).max() <= 1
    assert changes[200:].max() < 0.2 * changes[:8].max()


@pytest.mark.slow
def test_representation_stays_near_zero_without_hidden_variables():
    steps = run_random_steps(CausalRepWrapper(Slider(), SMALL), 2500)
    assert np.abs(np.mean([step[0][2:] for step in steps[-300:]], 0)).max() < 0.25


def test_representation_is_independent_of_rewards():
    unscaled = run_random_steps(CausalRepWrapper(Walker(), FAST_SETTINGS), 60)
    scaled = run_random_steps(
        CausalRepWrapper(TransformReward(Walker(), lambda r: -9 * r), FAST_SETTINGS), 60
    )
    np.testing.assert_array_equal(unscaled[-1][0], scaled[-1][0])


def test_constant_mode_appends_one_vector():
    env = CausalRepWrapper(Walker(), FAST_SETTINGS, mode="constant")
    first_episode = run_random_steps(env, 100)[25:50]
    assert len({step[0][4:].tobytes() for step in first_episode}) == 1
    freeze(env)
    (vector,) = {tuple(step[0][4:]) for step in run_random_steps(env, 60)}
    assert any(vector)


@pytest.mark.parametrize("slots", [None, [[0, 1], [2, 3]], [[0], [0, 1, 2]]])
def test_representation_size_is_independent_of_slots(slots):
    env = CausalRepWrapper(Walker(), FAST_SETTINGS, slots=slots, size=5)
    assert run_random_steps(env, 30)[-1][0].shape == (9,)
    adapter, features = env.component.learner.adapter, np.arange(8.0).reshape(2, 4)
    np.testing.assert_array_equal(adapter.from_slots(adapter.to_slots(features)), features)


def test_invalid_slots_are_rejected():
    with pytest.raises(ValueError, match="indices from 0 to 3"):
        CausalRepWrapper(Walker(), slots=[[0, 4]])
    with pytest.raises(ValueError, match="only to a flat Box"):
        CausalRepWrapper(make("KeyDoor"), slots=[[0]])


def test_observation_space_includes_representation():
    def get_wrapped_space(space):
        return CausalRepWrapper(Noise(space), size=2).observation_space

    values, image = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (8, 8, 3), np.uint8)
    flat = spaces.Box(np.array([0.0, -1, -1]), np.array([5.0, 1, 1]), dtype=np.float64)
    assert get_wrapped_space(spaces.Box(0, 5, (1,), np.float64)) == flat
    assert get_wrapped_space(image) == spaces.Dict(observation=image, causal_rep=values)
    assert get_wrapped_space(spaces.Dict(camera=image)) == spaces.Dict(
        camera=image, causal_rep=values
    )


@pytest.mark.slow
def test_hidden_variable_is_decodable_from_image_observations():
    def build_maze():
        return InterventionCurriculum(make("KeyDoor", observation="pixels"))

    run_random_vec_steps(env := VecCausalRep(DummyVecEnv([build_maze] * 16), train_every=32), 350)
    report = probe_variables(build_maze, steps=[30], episodes=60, trained=env, progress=False)
    assert report.accuracy()["swapped"][0] > 0.9
