"""The runner, the report, and the fairness of the exploration benchmark."""

import argparse
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from minigrid.wrappers import ImgObsWrapper
from PIL import Image

from benchmarks import overhead, report, throughput
from benchmarks.exploration import ablations, mzr, plan
from benchmarks.exploration.agents import BIN_COUNT, EpisodeRecorder, build_agent, build_vec_env
from benchmarks.exploration.methods import METHODS, NO_BLAME, apply_method, measure_learning_curve
from benchmarks.exploration.minigrid_envs import make_minigrid
from benchmarks.exploration.rlexplore import RLeXploreCallback, RLeXploreObservations
from benchmarks.intervals import bootstrap_means, compute_interval, format_mean, format_pooled_mean
from benchmarks.provenance import find_changed_settings
from benchmarks.runner import RESULTS_DIRECTORY, append_result, load_results, run_grid
from benchmarks.tables import insert_tables
from effectwrap import make
from effectwrap.exploration import attribution
from tests.toys import Counter, Walker, run_random_steps


def test_interrupted_grid_reruns_only_unfinished_cells(tmp_path):
    options, calls = argparse.Namespace(seeds=[0, 1, 2], jobs=1, address=None, results=tmp_path), []

    def measure_cell(size, seed):
        calls.append(seed)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return {"total": size + seed}

    with pytest.raises(KeyboardInterrupt):
        run_grid("grid", measure_cell, options, size=[10])
    assert [run["total"] for run in run_grid("grid", measure_cell, options, size=[10])] == [
        10,
        11,
        12,
    ]
    assert calls == [0, 1, 1, 2]


@pytest.mark.slow
def test_parallel_grid_returns_results_in_cell_order(tmp_path):
    options = argparse.Namespace(seeds=[0, 1], jobs=2, address=None, results=tmp_path)
    runs = run_grid("grid", lambda size, seed: {"total": size + seed}, options, size=[10, 20])
    assert [run["total"] for run in runs] == [10, 11, 20, 21]


def test_row_records_commit_and_detects_changed_defaults(tmp_path):
    options = argparse.Namespace(seeds=[0], jobs=1, address=None, results=tmp_path)
    (row,) = run_grid("exploration", lambda seed: {}, options)
    assert [path.name for path in tmp_path.iterdir()] == ["exploration.jsonl"]
    assert "commit" in row
    assert find_changed_settings("exploration", [row]) == []
    row["settings"]["bonus"]["width"] += 1
    del row["settings"]["bonus"]["max_lag"]
    assert find_changed_settings("exploration", [row]) == ["max_lag", "width"]


@pytest.mark.parametrize("path", sorted(RESULTS_DIRECTORY.glob("*.jsonl")), ids=lambda x: x.stem)
def test_stored_results_are_of_the_present_defaults(path):
    assert find_changed_settings(path.stem, load_results(path.parent, path.stem)) == []


def test_bootstrap_interval_matches_normal_approximation():
    values = np.random.default_rng(0).normal(size=200)
    half_width = 1.96 * values.std() / np.sqrt(200)
    expected = values.mean() - half_width, values.mean() + half_width
    np.testing.assert_allclose(compute_interval(bootstrap_means([values])), expected, atol=0.01)
    assert format_mean([0, 1]) == "0.50 (0.00 to 1.00)"
    # Tasks have equal weight, and only the seeds within each are resampled.
    assert format_pooled_mean([[0] * 5, [1] * 3]) == "0.50"


def test_docs_tables_match_stored_results():
    tables = report.build_all_tables(RESULTS_DIRECTORY)
    pages = [path.read_text() for path in report.find_pages(report.DOCS_DIRECTORY)]
    assert [insert_tables(page, tables) for page in pages] == pages
    assert all(any(text in page for page in pages) for text in tables.values())


@pytest.mark.slow
def test_report_writes_tables_and_plots(tmp_path, monkeypatch):
    (tmp_path / "docs/images").mkdir(parents=True)
    page = tmp_path / "README.md"
    page.write_text("Before\n<!-- results: pendulum -->\nstale\n<!-- end -->\nAfter\n")
    monkeypatch.setattr("sys.argv", ["report", "--docs", str(tmp_path / "docs")])
    report.main()
    before, _, header, *_, after = page.read_text().splitlines()
    assert (before, header[:11], after) == ("Before", "| Predictor", "After")
    assert Image.open(tmp_path / "docs/images/exploration.png").width > 500


def test_baselines_use_best_sweep_scale_and_effectwrap_uses_default(tmp_path):
    with pytest.raises(plan.MissingResultsError, match="Run the stage 'sweep' first"):
        plan.select_scale(tmp_path, "RND", "PPO")
    best_scales = plan.SCALES["PPO"][2], plan.SCALES["SAC"][0]
    for cell in plan.build_sweep_cells(plan.CHEAP_TASKS, None, None):
        append_result(
            tmp_path, plan.SWEEP_NAME, {**cell, "curve": [float(cell["scale"] in best_scales)]}
        )
    cells = plan.build_final_cells(tmp_path, "cheap", plan.CHEAP_TASKS, ["RND", "effectwrap"], None)
    scales = {(cell["task"], cell["method"]): cell["scale"] for cell in cells}
    assert (scales["KeyDoor", "RND"], scales["MountainCar", "RND"]) == best_scales
    assert scales["KeyDoor", "effectwrap"] is None
    assert not {cell["seed"] for cell in cells} & set(plan.SWEEP_SEEDS)


@pytest.mark.parametrize("name", ["DoorKey-5x5-v0", "KeyCorridorS3R3-v0", "MultiRoom-N4-S5-v1"])
def test_view_cache_and_noisy_tv_preserve_minigrid_trajectories(name):
    expected = run_random_steps(ImgObsWrapper(gym.make(f"MiniGrid-{name}")), 1500)
    actual = run_random_steps(make_minigrid(name, tv=True), 1500)
    np.testing.assert_array_equal([step[0][:7] for step in actual], [step[0] for step in expected])
    assert [step[1:4] for step in actual] == [step[1:4] for step in expected]
    assert len({step[0][7].tobytes() for step in actual}) == len(actual)


class StepNumberBonus:
    """A fake RLeXplore module whose bonus is the step number in the next observation."""

    def watch(self, **step):
        pass

    def compute(self, samples):
        before, after = samples["observations"], samples["next_observations"]
        assert (after[..., 2] == before[..., 2] + 1).all()
        assert ((samples["terminateds"] | samples["truncateds"]) == (after[..., 2] == 3)).all()
        return after[..., 2]


def create_step_number_callback(agent, make_env):
    callback = RLeXploreCallback(
        "ICM",
        10,
        RLeXploreObservations(build_vec_env(make_env, agent), is_minigrid=False),
        0,
        "cpu",
    )
    callback.reward_module = StepNumberBonus()
    return callback


def test_rlexplore_bonus_enters_ppo_returns_and_uses_terminal_observations():
    returns = []
    for callback in (None, create_step_number_callback("mlp", Counter)):
        model = build_agent("mlp", build_vec_env(Counter, "mlp"), 0, rollout_steps=3)
        returns.append(model.learn(24, callback).rollout_buffer.returns.reshape(8, 3))
    decay = 0.99 * 0.95
    expected = [10 + 20 * decay + 30 * decay**2, 20 + 30 * decay, 30]
    np.testing.assert_allclose(returns[1] - returns[0], [expected] * 8, rtol=1e-4)


@pytest.mark.slow
def test_nearest_neighbor_filter_preserves_ngu_bonuses():
    def collect_rewards(callbacks):
        model = build_agent("mlp", build_vec_env(make_cartpole, "mlp"), 0)
        return model.learn(2048, callbacks).rollout_buffer.rewards

    def make_cartpole():
        return make("CartPole-v1")

    expected = collect_rewards(
        RLeXploreCallback(
            "NGU",
            1,
            RLeXploreObservations(build_vec_env(make_cartpole, "mlp"), is_minigrid=False),
            0,
            "cpu",
        )
    )
    _, filtered_callbacks = apply_method(
        build_vec_env(make_cartpole, "mlp"), make_cartpole, "mlp", "NGU", 1, 0, "cpu"
    )
    assert expected.std() > 0.01
    np.testing.assert_array_equal(collect_rewards(filtered_callbacks), expected)


def test_rlexplore_bonus_is_added_to_matching_sac_replay_rows():
    def make_continuous_counter():
        env = Counter()
        env.action_space = gym.spaces.Box(-1, 1, (1,))
        return env

    model = build_agent("sac", build_vec_env(make_continuous_counter, "sac"), 0)
    replay = model.learn(
        512, create_step_number_callback("sac", make_continuous_counter)
    ).replay_buffer
    np.testing.assert_allclose(replay.rewards[:128], 1 + 10 * replay.next_observations[:128, :, 2])


@pytest.mark.parametrize("method", [*METHODS, NO_BLAME])
@pytest.mark.slow
def test_method_changes_ppo_rewards_but_not_reported_return(method):
    env, callbacks = apply_method(
        build_vec_env(Walker, "mlp"), Walker, "mlp", method, 1.0, 0, "cpu"
    )
    recorder, model = EpisodeRecorder(), build_agent("mlp", env, 0)
    rewards = model.learn(1024, [recorder, *callbacks]).rollout_buffer.rewards[:24]
    assert set(recorder.returns) == {25}
    assert (rewards.mean() > 1.01) == (method != "none")


def test_rlexplore_images_are_channel_first_in_0_to_255():
    for make_env, is_minigrid, shape in [
        (lambda: make("KeyDoor"), False, (6, 12, 15)),
        (lambda: make("KeyDoor", observation="pixels"), False, (3, 60, 75)),
        (lambda: make_minigrid("DoorKey-8x8-v0", tv=True), True, (3, 8, 7)),
    ]:
        frames = RLeXploreObservations(
            build_vec_env(make_env, "mlp"), is_minigrid=is_minigrid
        ).reset()
        assert (frames.shape[1:], frames.dtype, frames.max()) == (shape, np.float32, 255)


def test_curve_fills_bins_without_episodes():
    recorder = EpisodeRecorder()
    recorder.end_steps, recorder.returns = [25, 26, 55], [1, 2, 5]
    assert recorder.compute_curve(200) == [1.5] * 5 + [5] * 15


@pytest.mark.slow
def test_exploration_benchmarks_run_with_small_budgets(monkeypatch):
    assert (
        len(measure_learning_curve("MultiRoom-N4-S5+TV", "E3B", 0.01, 1024, 0)["curve"])
        == BIN_COUNT
    )
    for name, value in (("CASES", [("single", 1), ("sb3", 2), ("vector", 2)]), ("ENV_COUNT", 2)):
        monkeypatch.setattr(throughput, name, value)
    for name in ("_TRAINING_STEPS", "_MIN_TIMED_STEPS"):
        monkeypatch.setattr(throughput, name, 128)
    times = throughput.measure_throughput("KeyDoor", "bonus", seed=0)
    assert list(times) == ["real", "single 1", "sb3 2", "vector 2"]
    assert all(case["cpu"] > 0 for case in times.values())
    run_random_steps(game := mzr.VisitRecorder(make("MZR")), 200)
    assert {room for room, _, _ in game.first_visits} == {1}
    assert 20 < len(game.first_visits) < 200


def test_ablation_removes_a_compiled_rule_and_restores_it():
    moments = np.zeros(1, attribution.OUTCOME_MOMENTS)[0]
    moments["count"], moments["predicted_variance"], moments["actual_variance"] = 999, 1, 1
    with ablations.replace_attribute(*ablations.ABLATIONS["noise"].replacement):
        assert not attribution._is_noise(moments)
    assert attribution._is_noise(moments)


def test_wrapper_overhead_excludes_inner_layer_time(monkeypatch):
    clock, step = [0.0], Walker.step

    def advance_clock_and_step(env, action):
        clock[0] += 1
        return step(env, action)

    monkeypatch.setattr(Walker, "step", advance_clock_and_step)
    monkeypatch.setattr("benchmarks.stopwatch.time", SimpleNamespace(process_time=lambda: clock[0]))
    monkeypatch.setattr(overhead, "ROLLOUT_STEPS", 64)
    monkeypatch.setitem(overhead.TASKS, "KeyDoor", (Walker, 64))
    expected = dict.fromkeys(overhead.WRAPPER_LABELS, 0) | {"ppo": 64}
    assert overhead.measure_overhead("KeyDoor", 2, 64, 0) == expected
