import lzma
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from effectwrap import (
    AdaptiveCurriculum,
    AdaptiveSettings,
    CheckpointError,
    ControlledEffectBonus,
    InterventionCurriculum,
    Stage,
    Variable,
    evaluate_protocols,
    freeze,
    load,
    make,
    save,
    vector,
)
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.core.component import StateDict
from effectwrap.interventions.adaptive.ranges import AdaptiveRanges
from effectwrap.sb3 import EffectCallback, VecAdaptiveCurriculum
from effectwrap.wrappers.stack.persistence import load_state_dicts
from tests.toys import FAST_SETTINGS, run_random_steps, run_random_vec_steps, snapshot_state

VARIABLES = [Variable("load", (0, 10), (10, 20)), Variable("hue", (0, 10), (10, 20))]


class Lift(gym.Env):
    """Succeeds, after two steps, if the load is at most `strength`. `hue` has no effect."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, strength=7.5, reports_success=True):
        self.load, self.hue, self.strength, self.reports_success = (
            5.0,
            5.0,
            strength,
            reports_success,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_success = self.load <= self.strength
        info = {"is_success": is_success} if self.reports_success else {}
        return np.zeros(1, np.float32), 50.0 * is_success - 70, self.step_count == 2, False, info


def make_lift_env(*args, **kwargs):
    return InterventionCurriculum(Lift(*args, **kwargs), variables=VARIABLES)


def build_ranges(variables, default=None, **settings):
    """Build the component without an env."""
    adaptable = {v.name: (v, None if default is None else v.cdf("A", default)) for v in variables}
    return AdaptiveRanges(adaptable, AdaptiveSettings(**settings))


def simulate_episodes(ranges, episodes, compute_result, is_flag=True):
    """Record episodes scored by `compute_result(point, rng)`, and return the maximum mean bound."""
    rng, max_reach = np.random.default_rng(0), 0
    for _ in range(episodes):
        quantiles = ranges.proposal(rng)
        value = float(compute_result(np.hstack([u.ravel() for u in quantiles.values()]), rng))
        ranges.record_episode(quantiles, value, value if is_flag else None)
        max_reach = max(max_reach, ranges.state_dict().arrays["bounds"].mean())
    return max_reach


def assert_load_range_matches_strength(env):
    assert env.ranges() == env.component.get_ranges()
    assert env.ranges()["load"][0] == 0
    assert 6 <= env.ranges()["load"][1] <= 9


@pytest.mark.parametrize(
    ("reports_success", "settings"),
    [(True, {}), (False, {"success": "-4e1", "window": "12"}), (False, {})],
)
def test_ranges_widen_up_to_the_success_limit(reports_success, settings):
    env = AdaptiveCurriculum(
        make_lift_env(strength=-1, reports_success=reports_success), settings, focus=1, uniform=0
    )
    run_random_steps(env, 100)
    env.unwrapped.strength = 7.5
    run_random_steps(env, 2000, seed=1)
    assert_load_range_matches_strength(env)
    assert env.ranges()["hue"] == (0, 10)
    assert (
        max(env.reset()[1]["intervention"]["load"] for _ in range(300))
        <= env.ranges()["load"][1] + 1
    )


def test_ranges_shrink_when_the_agent_fails():
    env = AdaptiveCurriculum(make_lift_env(strength=100))
    run_random_steps(env, 800)
    assert env.ranges() == {"load": (0, 10), "hue": (0, 10)}
    env.unwrapped.strength = -1
    run_random_steps(env, 1000)
    assert env.ranges() == {"load": (5, 5), "hue": (5, 5)}


def test_bound_moves_one_step_per_window():
    ranges = build_ranges(VARIABLES, window=5, step=0.1)
    highs = []
    for _ in range(6):
        ranges.record_episode({"load": np.array(0.52), "hue": np.array(0.5)}, 0, 1)
        highs.append(ranges.get_ranges()["load"][1])
    assert highs == pytest.approx([5, 5, 5, 5, 5.5, 5.5])
    assert ranges.get_metrics()["reach/load_high"] == 0.1
    assert ranges.get_metrics()["reach"] == 0.025


def test_failure_outside_the_ranges_moves_no_bound():
    ranges = build_ranges(VARIABLES, window=1)
    ranges.record_episode({"load": np.array(0.55), "hue": np.array(0.5)}, 0, 1)
    ranges.record_episode({"load": np.array(0.6), "hue": np.array(0.99)}, 0, 0)
    assert ranges.get_ranges()["load"] == pytest.approx((5, 6))


def test_success_outside_the_ranges_widens_all_bounds():
    ranges = build_ranges(VARIABLES, window=2)
    for _ in range(2):
        ranges.record_episode({"load": np.array(0.5), "hue": np.array(0.99)}, 0, 1)
    assert ranges.get_ranges() == dict.fromkeys(["load", "hue"], pytest.approx((4, 6)))


@pytest.mark.parametrize("focus", [1, 3])
def test_focus_starts_only_after_success_at_the_defaults(focus):
    ranges = build_ranges([Variable("x", ([0] * 5, [1] * 5))], focus=focus, uniform=0.25)
    rng = np.random.default_rng(0)
    for success, moved_count in [(0, 0), (1, focus), (0, 0)]:
        for _ in range(16):
            ranges.record_episode({"x": np.full(5, 0.5)}, 0, success)
        offsets = np.abs([ranges.proposal(rng)["x"] - 0.5 for _ in range(2000)])
        is_near = offsets.max(1) <= 0.1
        assert is_near.mean() == pytest.approx(0.75, abs=0.03)
        assert set(np.count_nonzero(offsets[is_near], 1)) == {moved_count}


def test_single_variable_is_still_sampled_from_its_interior():
    ranges, rng = build_ranges(VARIABLES[:1], uniform=0), np.random.default_rng(0)
    simulate_episodes(ranges, 400, lambda u, rng: 0.75)  # normalizes to a score of 0.5
    counts = np.histogram([ranges.proposal(rng)["load"] for _ in range(3000)], 10, (0, 1))[0]
    np.testing.assert_allclose(counts / 3000, np.array([7, *[2] * 8, 7]) / 30, atol=0.02)


def test_focus_weight_is_highest_for_the_side_with_most_outcome_variance():
    ranges = build_ranges(VARIABLES, focus=1, uniform=0)
    simulate_episodes(ranges, 1500, lambda u, rng: u[0] < 0.85 or rng.random() < 0.75)
    metrics, rng = ranges.get_metrics(), np.random.default_rng(0)
    assert metrics["focus/load_high"] > 2 * metrics["focus/load_low"]
    loads = np.array([ranges.proposal(rng)["load"] for _ in range(2000)])
    assert np.mean(loads > 0.9) > 1.5 * np.mean(loads < 0.1)


@pytest.mark.parametrize(
    ("compute_result", "is_flag"),
    [
        (lambda u, rng: rng.random() < 0.3, True),
        (lambda u, rng: rng.random() < 0.3, False),
        (lambda u, rng: -200, False),
        (lambda u, rng: rng.normal(1e6, 1e3), False),
        (lambda u, rng: rng.exponential(1e-6), False),
        (lambda u, rng: -100 * (rng.random() < 0.1), False),
    ],
)
@pytest.mark.slow
def test_random_results_keep_the_ranges_narrow(compute_result, is_flag):
    assert simulate_episodes(build_ranges(VARIABLES), 3000, compute_result, is_flag) <= 0.25


@pytest.mark.slow
def test_random_policy_keeps_cartpole_ranges_narrow():
    env = AdaptiveCurriculum(make("CartPole-v1"))
    run_random_steps(env, 15_000)
    assert env.component.get_metrics()["reach"] <= 0.1


def test_ranges_are_invariant_to_affine_scaling_of_returns():
    final_ranges = []
    for scale, shift in [(1, 0), (1e-6, 0), (1e4, -1e9)]:
        ranges = build_ranges(VARIABLES)
        for skill in (0, 1):

            def compute_result(u, rng, skill=skill, scale=scale, shift=shift):
                return shift + scale * (skill * (u[0] < 0.7) + rng.normal(0, 0.1))

            simulate_episodes(ranges, 100 + 700 * skill, compute_result, is_flag=False)
        final_ranges.append(ranges.get_ranges())
    assert final_ranges[0] == final_ranges[1] == final_ranges[2]
    assert final_ranges[0]["load"] == pytest.approx((0, 7), abs=1)


def test_only_the_difficult_element_of_a_matrix_variable_stays_narrow():
    ranges = build_ranges([Variable("x", (np.zeros((5, 6)), np.ones((5, 6))))])
    simulate_episodes(ranges, 3000, lambda u, rng: u[7] < 0.7)
    low, high = ranges.get_ranges()["x"]
    assert high[1, 1] <= 0.8
    assert np.mean(high - low) > 0.9


def test_non_expandable_side_has_no_metrics_and_keeps_its_probability():
    ranges = build_ranges([Variable("switch", (0, 1), whole=True)], default=0, uniform=0)
    assert ranges.get_ranges() == {"switch": (0, 0)}
    simulate_episodes(ranges, 200, lambda u, rng: 1)
    assert ranges.get_ranges() == {"switch": (0, 1)}
    keys = ["reach", "score", "reach/switch_high", "focus/switch_high"]
    assert ranges.get_metrics() == dict.fromkeys(keys, 1)
    rng = np.random.default_rng(0)
    assert np.mean([ranges.proposal(rng)["switch"] < 0.5 for _ in range(3000)]) == pytest.approx(
        1 / 2, abs=0.02
    )


@pytest.mark.parametrize("cls", [DummyVecEnv, SubprocVecEnv])
def test_sb3_vec_env_pools_episodes_of_all_envs(cls):
    options = {"start_method": "fork"} if cls is SubprocVecEnv else {}
    env = VecAdaptiveCurriculum(cls([make_lift_env] * 3, **options), focus=1)
    run_random_vec_steps(env, 500)
    assert env.component.state_dict().description["episodes"] == 750
    assert_load_range_matches_strength(env)
    env.close()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.slow
def test_gymnasium_vector_env_pools_episodes_of_all_envs(cls, mode):
    env = vector.AdaptiveCurriculum(cls([make_lift_env] * 3, autoreset_mode=mode), focus=1)
    env.reset(seed=0)
    for _ in range(600):
        env.step(np.zeros(3, int))
    assert_load_range_matches_strength(env)
    env.close()


def test_score_excludes_the_exploration_bonus():
    env = AdaptiveCurriculum(
        ControlledEffectBonus(make_lift_env(100, False), FAST_SETTINGS, task_weight=0)
    )
    run_random_steps(env, 20)
    assert env.component.get_metrics()["score"] == -40


def test_state_survives_save_and_load_and_is_constant_when_frozen(tmp_path):
    trained, restored = (AdaptiveCurriculum(make_lift_env()) for _ in range(2))
    run_random_steps(trained, 300)
    save(trained, tmp_path / "state")
    load(restored, tmp_path / "state")
    for env in (trained, restored):
        run_random_steps(env, 300, seed=1)
    assert snapshot_state(restored) == snapshot_state(trained)
    freeze(restored)
    run_random_steps(restored, 100)
    assert snapshot_state(restored)["adaptive"] == snapshot_state(trained)["adaptive"]
    with pytest.raises(CheckpointError, match="same variables"):
        load(AdaptiveCurriculum(make("Pendulum-v1")), tmp_path / "state")


def test_checkpoint_loads_under_different_settings(tmp_path):
    trained, restored = (
        AdaptiveCurriculum(make_lift_env()),
        AdaptiveCurriculum(make_lift_env(), window=2, history=5),
    )
    run_random_steps(trained, 300)
    save(trained, tmp_path / "state")
    load(restored, tmp_path / "state")
    assert restored.ranges() == trained.ranges() != AdaptiveCurriculum(make_lift_env()).ranges()


@pytest.mark.parametrize("name", ["bounds", "recent"])
@pytest.mark.parametrize("array", [None, np.zeros((3, 3)), np.full((2, 2), np.nan)])
def test_corrupt_state_is_rejected(name, array):
    ranges = build_ranges(VARIABLES)
    state = ranges.state_dict()
    with pytest.raises(CheckpointError, match=name):
        ranges.validate_state(replace(state, arrays=state.arrays | {name: array}))


def test_format_1_migration_preserves_ranges(tmp_path):
    compressed = Path("tests/fixtures/format_1.safetensors.xz").read_bytes()
    (path := tmp_path / "state").write_bytes(lzma.decompress(compressed))
    env = AdaptiveCurriculum(make("Pendulum-v1"))
    load(env, path)
    (saved,) = read_checkpoint(path)["adaptive"]
    expected = [[1], [1], [10]] + saved.arrays["reach"] * (-1, 1) * [[0.3], [0.3], [2]]
    np.testing.assert_allclose(list(env.ranges().values()), expected)
    assert env.component.state_dict().description == saved.description
    run_random_steps(env, 200)


def test_format_1_migration_broadcasts_bounds_to_vector_elements():
    ranges = build_ranges([Variable("x", ([0, 0], [9, 12])), Variable("y", (0, 6))], default=3)
    arrays = {"reach": np.array([[1, 1 / 3], [0, 2 / 3]]), "first": np.zeros(100)}
    arrays["recent"] = np.roll(np.arange(100.0), 30)
    state = StateDict({"variables": ["x", "y"], "episodes": 130}, arrays, version=1)
    load_state_dicts(ranges, {"adaptive": [state]})
    np.testing.assert_allclose(ranges.get_ranges()["x"], [[0, 0], [5, 6]])
    assert ranges.get_ranges()["y"] == pytest.approx((3, 5))
    assert ranges.get_metrics()["score"] == np.arange(60, 100).mean()


def test_set_stages_disables_adaptation():
    env = AdaptiveCurriculum(make_lift_env(strength=100), uniform=0)
    env.get_wrapper_attr("set_stages")(None)
    run_random_steps(env, 400)
    assert env.component.get_metrics()["reach"] == 0
    assert np.ptp([env.reset()[1]["intervention"]["load"] for _ in range(50)]) > 8


@pytest.mark.parametrize("settings", [{}, {"success": 0}])
def test_non_finite_return_is_rejected(settings):
    with pytest.raises(ValueError, match="rewards finite"):
        build_ranges(VARIABLES, **settings).record_episode({"load": np.array(0.5)}, np.nan, None)


def test_protocols_sample_the_full_space_regardless_of_adapted_ranges():
    env = AdaptiveCurriculum(make_lift_env())
    scores = evaluate_protocols(lambda _: 0, env, protocols="load A", episodes=60, progress=False)
    assert 0.5 < np.mean(np.equal(scores["load A"].returns, -40)) < 0.9


def test_space_b_and_mid_episode_stages_are_not_adapted():
    stages = [Stage("load"), Stage("hue", "B"), Stage("hue", step=1)]
    env = AdaptiveCurriculum(InterventionCurriculum(Lift(), stages, variables=VARIABLES))
    assert list(env.component.get_ranges()) == ["load"]
    assert env.reset(seed=0)[1]["intervention"]["hue"] >= 10
    assert np.ptp([step[4]["intervention"]["hue"] for step in run_random_steps(env, 80)[1::2]]) > 7


def test_stage_whose_step_range_includes_reset_is_not_adapted():
    stages = [Stage("load", every=2), Stage("hue", step=(0, 1))]
    env = AdaptiveCurriculum(InterventionCurriculum(Lift(), stages, variables=VARIABLES))
    run_random_steps(env, 80)
    assert list(env.ranges()) == ["load"]
    assert env.component.state_dict().description["episodes"] == 20


def test_long_variable_names_with_a_common_prefix_are_logged(tmp_path):
    names = [f"a_very_long_name_that_differs_only_at_its_end_{i}" for i in range(2)]
    variables = [Variable(name, (0, 1), apply=lambda env, value: None) for name in names]
    env = AdaptiveCurriculum(InterventionCurriculum(Lift(), variables=variables))
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1)
    model.set_logger(configure(str(tmp_path), ["log", "csv"]))
    model.learn(32, EffectCallback())
    assert f"effectwrap/adaptive_reach/{names[1]}_high" in (tmp_path / "progress.csv").read_text()
    assert "adaptive_reach" in (tmp_path / "log.txt").read_text()


def test_ranges_widen_despite_infeasible_causalworld_scenes():
    env = AdaptiveCurriculum(make("Pushing", max_episode_steps=1), window=1, success=-1e9)
    run_random_steps(env, 20)
    assert env.component.get_metrics()["reach"] > 0.8
    assert "joint_positions" in env.reset()[1]["intervention"]


@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(1, 5)), min_size=1, max_size=3),
    st.lists(st.booleans(), max_size=30),
    st.none() | st.integers(-20, 20),
    st.booleans(),
    st.floats(0.01, 1),
)
def test_samples_and_ranges_stay_within_space_a(bounds, outcomes, default, whole, step):
    low, width = np.squeeze(np.transpose(bounds))
    variable, rng = Variable("x", (low, low + width), whole=whole), np.random.default_rng(0)
    ranges = build_ranges([variable], default, window=1, step=step)
    for outcome in outcomes:
        quantiles = ranges.proposal(rng)
        assert quantiles["x"].shape == low.shape
        assert np.all((quantiles["x"] >= 0) & (quantiles["x"] <= 1))
        ranges.record_episode(quantiles, 0, outcome)
        assert np.all(np.diff([low, *ranges.get_ranges()["x"], low + width], axis=0) >= 0)


def test_env_spec_recreates_the_wrapper():
    env = AdaptiveCurriculum(make("Pendulum-v1"), yaml.safe_load("focus: 1"))
    assert gym.make(env.spec).reset(seed=3)[1] == env.reset(seed=3)[1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: VecAdaptiveCurriculum(DummyVecEnv([Lift])), "wrapper_class"),
        (lambda: AdaptiveCurriculum(DummyVecEnv([make_lift_env])), "VecAdaptiveCurriculum"),
        (lambda: AdaptiveCurriculum(AdaptiveCurriculum(make_lift_env())), "already has"),
        (lambda: AdaptiveCurriculum(InterventionCurriculum(Lift(), "none")), "nothing to adapt"),
        (lambda: AdaptiveCurriculum(Lift()), "has no variables"),
        (lambda: AdaptiveCurriculum(make_lift_env(), focus=0), "focus must be"),
        (lambda: AdaptiveCurriculum(make_lift_env(), uniform=2), "uniform must be"),
        (lambda: AdaptiveCurriculum(make_lift_env(), step=0), "step must be"),
    ],
)
def test_invalid_stack_or_setting_is_rejected(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_episode_truncated_by_an_outer_wrapper_is_scored():
    inside = AdaptiveCurriculum(TimeLimit(make("Pendulum-v1"), 5), window=2)
    outside = TimeLimit(AdaptiveCurriculum(make("Pendulum-v1"), window=2), 5)
    for env in (inside, outside):
        env.reset(seed=0)
        for _ in range(300):
            if env.step(np.zeros(1))[3]:
                env.reset()
    assert outside.env.component.state_dict().description["episodes"] == 60
    np.testing.assert_equal(
        outside.env.component.state_dict().arrays, inside.component.state_dict().arrays
    )


def test_proposal_is_uniform_once_all_of_space_a_is_solved():
    ranges = build_ranges(VARIABLES, default=5.0)
    simulate_episodes(ranges, 1500, lambda *_: 1.0)
    rng = np.random.default_rng(0)
    points = np.array([ranges.proposal.sample_point(rng) for _ in range(2000)])
    np.testing.assert_allclose(np.histogram(points, 10, (0, 1))[0], 400, atol=70)
