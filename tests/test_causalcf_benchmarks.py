"""The measurements and tables of the CausalWorld benchmarks."""

import numpy as np
import pytest

from benchmarks.causalcf import published, simulator
from benchmarks.runner import append_result


def test_published_actor_appends_representation_to_observation():
    weights = {"causal_rep": np.array([2.0]), "b0": 0, "b1": -1, "b2": 0}
    weights |= {"w0": np.array([[1.0, -1], [1, -1]]), "w1": np.eye(2), "w2": np.eye(2) / 4}
    assert published.compute_action(weights, np.array([1.0])).tolist() == pytest.approx(
        [np.tanh(0.5), 0]
    )


def test_score_outside_sampling_error_is_listed(tmp_path):
    for agent, scores in published.PUBLISHED_SCORES.items():
        for protocol, score in zip(published.PROTOCOLS, scores, strict=True):
            offset = 0.1 if (agent, protocol) == ("cf", "P4") else 0.01
            cell = {"agent": agent, "protocol": protocol}
            cell["integrated"] = [score + offset - 0.1, score + offset + 0.1] * 15
            append_result(tmp_path, published.NAME, cell)
    rows = published.build_tables(tmp_path)["thesis-policies"].splitlines()[2:]
    assert [row.split("|")[-2].strip() for row in rows] == ["", "", "P4: 0.58 against 0.48", ""]


def test_speed_benchmark_compares_identical_trajectories(monkeypatch):
    for name in ("EPISODE_COUNT", "EPISODE_STEPS", "TIMED_RESETS"):
        monkeypatch.setattr(simulator, name, 2)
    result = simulator.measure_speed("Picking", 0)
    assert result["largest_difference"] < 1e-12
    assert set(result["milliseconds"]) == {"step", "stock step", "reset", "stock reset"}
