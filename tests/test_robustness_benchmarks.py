"""The envs, measurements and tables of the robustness benchmarks."""

import numpy as np
import pytest

from benchmarks.robustness import (
    agents,
    conditioning,
    curricula,
    forecasts,
    oracle_regression,
    probes,
    tracking,
)
from benchmarks.runner import append_result
from effectwrap import Stage


@pytest.mark.parametrize("task", ["CartPole", "Pendulum"])
def test_oracle_observes_reversal_and_baseline_observes_last_action(task):
    oracle, baseline = (agents.TASKS[task].make_env(method) for method in ("oracle", "frame stack"))
    action, velocity_signs = (1 if task == "CartPole" else np.array([2.0])), {}
    size = oracle.unwrapped.observation_space.shape[0]
    for seed in range(16):
        oracle_input = oracle.reset(seed=seed)[0][size]
        baseline.reset(seed=seed)
        baseline.unwrapped.state = np.zeros_like(baseline.unwrapped.state)
        observation = baseline.step(action)[0]
        assert observation[-1] > 0
        velocity_signs[oracle_input] = np.sign(baseline.unwrapped.state[1])
    assert velocity_signs == {-1: 1, 1: -1}


@pytest.mark.parametrize("method", agents.METHODS)
@pytest.mark.slow
def test_every_agent_is_evaluated_in_spaces_a_and_b(method, monkeypatch):
    monkeypatch.setattr(agents, "EPISODE_COUNT", 8)
    result = agents.measure_returns("CartPole", method, 1, seed=0)
    assert result["A"] != result["B"]


@pytest.mark.parametrize("task", conditioning.TASKS)
def test_oracle_observes_mid_episode_change(task):
    env = conditioning.TASKS[task].make_env(oracle=True)
    env.get_wrapper_attr("set_stages")([Stage(), Stage(step=1)])
    size, change_count = env.unwrapped.observation_space.shape[0], 0
    for seed in range(6):
        first = env.reset(seed=seed)[0][size:]
        later = [env.step(0 * env.action_space.sample())[0][size:] for _ in range(2)][-1]
        change_count += (first != later).any()
    assert change_count


@pytest.mark.parametrize(("oracle", "gap_closed"), [((19, 20, 21), "70%"), ((5, 20, 35), "")])
def test_gap_closed_is_reported_only_for_significant_gap(oracle, gap_closed, tmp_path):
    for method, returns in {"blind": (9, 10, 11), "effectwrap": (17,), "oracle": oracle}.items():
        for value in returns:
            run = {"task": "CartPole", "method": method, "A": value, "B": 0}
            append_result(tmp_path, agents.NAME, run)
    cells = agents.build_tables(tmp_path)["hidden-variables"].splitlines()[3].split("|")
    assert [cell.strip() for cell in cells[2:5]] == ["effectwrap [1]", "17.0", gap_closed]


@pytest.mark.slow
def test_robustness_benchmarks_run_with_small_budgets(monkeypatch):
    monkeypatch.setattr(forecasts, "HELD_OUT_EPISODES", 3)
    monkeypatch.setattr(curricula, "EPISODE_COUNT", 8)
    errors = forecasts.measure_forecasts(300, seed=0)
    assert errors["informed_copy"] == errors["blind_copy"]
    assert errors["informed_model"] != errors["blind_model"]
    assert curricula.measure_easy_task("CartPole-v1", "adaptive", 1, seed=0)["reach"] < 0.5
    assert set(probes.measure_probes("Pendulum", 80, 20, seed=0)["untrained"]) == {"m", "g"}
    monkeypatch.setattr(conditioning, "EPISODE_COUNT", 2)
    assert (
        len({*conditioning.measure_returns("Thruster", "DQN", "effectwrap", 50, seed=0).values()})
        == 3
    )
    monkeypatch.setattr(oracle_regression, "UPDATE_COUNT", 300)
    env = probes.TASKS["MountainCar"].make_env()
    assert oracle_regression.compute_oracle_r2(env, 3000, 40, 9, 0)["force"] > 0.5


@pytest.mark.slow
def test_mid_episode_change_is_tracked_within_30_steps(monkeypatch):
    monkeypatch.setattr(tracking, "CALIBRATION_EPISODES", 15)
    monkeypatch.setattr(tracking, "TEST_EPISODES", 4)
    before, *_, after_30, _ = tracking.measure_tracking("Pendulum-v1", None, 8000, seed=0)[
        "readings"
    ]
    assert (before, after_30) == pytest.approx(
        (tracking.VALUE_BEFORE, tracking.VALUE_AFTER), abs=0.1
    )


@pytest.mark.parametrize("task", curricula.HARD_TASKS)
@pytest.mark.slow
def test_hard_task_is_solved_by_script_but_not_by_untrained_agent(task, monkeypatch):
    monkeypatch.setattr(curricula, "REGION_COUNT", 16)
    monkeypatch.setattr(curricula, "EPISODES_PER_REGION", 1)
    assert curricula.measure_hard_task(task, "scripted", 1, seed=0)["mean"] == 1
    assert curricula.measure_hard_task(task, "uniform", 1, seed=0)["mean"] < 0.1
