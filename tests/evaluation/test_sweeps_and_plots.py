"""Per-episode results, sweeps, and the layout of plots."""

import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Annotation
from scipy import stats

from effectwrap import InterventionCurriculum, Variable, evaluate_protocols, sweep
from effectwrap.evaluation import ProtocolResults, ProtocolScore, plot_bars, plot_radar, plot_sweep


class LinearRewardEnv(gym.Env):
    """Rewards `x + 10 y` plus noise at each of four steps, and reports success if `x > 1.5`."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    x, y, wind = 1.0, 1, np.zeros(2)
    causal_variables = (
        Variable("x", (1, 2), (2, 4)),
        Variable("y", (0, 1), (2, 3), whole=True),
        Variable("wind", ([0, 0], [1, 2])),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.noise = 0, self.np_random.normal(0, 0.01)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {"is_success": np.float32(self.x > 1.5)}
        return action, self.x + 10 * self.y + self.noise, False, self.steps == 4, info


def get_zero_action(_):
    return np.zeros(1, np.float32)


def run_sweep(variables, task=LinearRewardEnv, **options):
    return sweep(get_zero_action, task, variables, **{"episodes": 3, "progress": False} | options)


def test_results_store_the_values_and_success_of_each_episode(tmp_path):
    results = evaluate_protocols(
        get_zero_action, LinearRewardEnv, protocols="all A, x b", episodes=12, progress=False
    )
    score = results["all A"]
    assert score.returns == pytest.approx(
        [4 * (v["x"] + 10 * v["y"]) for v in score.values], abs=0.2
    )
    assert list(score.is_success) == [values["x"] > 1.5 for values in score.values]
    assert 0 < score.success_rate < results["x B"].success_rate == 1
    results.save(path := tmp_path / "results.json")
    assert ProtocolResults.load(path) == results
    path.write_text(json.dumps({"P0": {"returns": [1, 2], "integrated": [], "final": []}}))
    assert ProtocolResults.load(path) == {"P0": ProtocolScore((1, 2))}


def test_single_episode_has_no_interval():
    results = evaluate_protocols(get_zero_action, LinearRewardEnv, episodes=1, progress=False)
    assert results["none"].interval is None and " to " not in str(results)
    assert not plot_bars(results).axes[0].collections
    result = run_sweep("x", episodes=1)
    assert result.intervals is None and not result.plot().axes[0].collections


def test_sweep_spans_both_spaces_with_the_same_initial_states(tmp_path):
    result = run_sweep("x", points=4, path=tmp_path / "x.png")
    assert result.axes[0].values == (1, 2, 3, 4)
    np.testing.assert_allclose(np.diff(result.means), 4)
    assert ((result.intervals[:, 0] < result.means) & (result.means < result.intervals[:, 1])).all()
    figure = plot_sweep({"costs $1$": result, "_other": result})
    assert [text.get_text() for text in figure.legends[0].texts] == [
        *("costs $1$", "_other", "space A", "space B", "default")
    ]
    spans = [(patch.get_x(), patch.get_x() + patch.get_width()) for patch in figure.axes[0].patches]
    assert spans == [(1, 2), (2, 4)] and (tmp_path / "x.png").exists()


def test_sweep_supports_two_variables_and_mid_episode_steps():
    result = run_sweep({"x": ["1e0", 3], "y": range(3)}, step=1, duration=2)
    np.testing.assert_allclose(result.means, [[24, 44, 64], [28, 48, 68]], atol=0.1)
    np.testing.assert_array_equal(result.plot().axes[0].images[0].get_array(), result.means.T)
    assert run_sweep("x, y", points=9).means.shape == (9, 4)


def test_sweep_supports_log_choice_vector_and_custom_variables():
    log_uniform = Variable("x", {"loguniform": [0.01, 1]})
    assert run_sweep(log_uniform, points=3).axes[0].values == (0.01, 0.1, 1)
    assert run_sweep(Variable("x", {"choice": [5, 2]})).axes[0].values == (2, 5)
    assert run_sweep({"wind": [3]}).scores[0].values[0] == {"wind": [3, 3]}
    custom_variable = Variable(
        "half", (0, 2), apply=lambda env, value: setattr(env, "x", value / 2)
    )
    task = InterventionCurriculum(LinearRewardEnv(), variables=custom_variable)
    np.testing.assert_allclose(run_sweep("half", task, points=2).means, [40, 44], atol=0.1)


class RewardOffset(gym.RewardWrapper):
    x = 0.0

    def reward(self, reward):
        return reward + 100 * self.x


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"apply": lambda env, value: setattr(env, "x", value / 2)}, [40, 44]),
        ({"on": "RewardOffset"}, [44, 844]),
    ],
)
def test_sweep_keeps_apply_and_on_of_variable_declared_as_dict(fields, expected):
    declaration = {"name": "x", "a": [0, 2], **fields}
    result = run_sweep([declaration], RewardOffset(LinearRewardEnv()), points=2)
    np.testing.assert_allclose(result.means, expected, atol=0.1)


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ("x, y, wind", {}, "one or two variables"),
        ("x, X", {}, "two different"),
        ("wind", {}, "one number for each value"),
        ({"y": [0.5]}, {}, "integer"),
        ("x, action_noise", {"points": 99}, "at most 2,500"),
    ],
)
def test_invalid_sweep_is_rejected(variables, options, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(variables, **options)


def build_results(means, name="protocol"):
    return ProtocolResults({f"{name} {i}": ProtocolScore((mean,)) for i, mean in enumerate(means)})


@pytest.mark.parametrize("protocol_count", [3, 12, 14, 15, 40])
@pytest.mark.parametrize("name", ["P", "damping:right_ankle_joint"])
def test_radar_labels_do_not_overlap(protocol_count, name):
    figure = plot_radar(build_results(np.linspace(1, 2, protocol_count), name))
    FigureCanvasAgg(figure).draw()
    labels = [text for text in figure.axes[0].texts if isinstance(text, Annotation)]
    boxes = [label.get_window_extent() for label in labels]
    assert len(boxes) == protocol_count
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    if labels[1].get_rotation() == 0:
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    else:  # radial labels can overlap only at their inner ends
        spacing = np.pi * figure.axes[0].bbox.width / protocol_count
        assert spacing > labels[0].get_size() * figure.dpi / 72


@pytest.mark.parametrize("means", [[500, 490, 495], [-200, -204, -202], [-1, -0.98, 0.5]])
def test_radar_origin_does_not_exaggerate_differences(means):
    r_min, r_max = plot_radar(build_results(means)).axes[0].get_ylim()
    first, second = (mean - r_min for mean in means[:2])
    assert first / second == pytest.approx(1, abs=0.025) and r_max >= max(means)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"choice": [1]}, (2, 4), (1, 2, 3, 4)),
        ((1, 2), {"loguniform": [2, 100]}, (1, 10, 100)),
        (stats.randint(2, 4), None, (2, 3)),
    ],
)
def test_sweep_grid_follows_the_distribution_of_each_space(a, b, expected):
    assert run_sweep(Variable("x", a, b), points=3).axes[0].values == expected
