"""Blame plots of every kind of observation, as figures and as animations."""

import sys
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from imageio_ffmpeg import read_frames
from PIL import Image
from stable_baselines3 import A2C

from effectwrap import CausalRepWrapper, ControlledEffectBonus, freeze, get_mode
from effectwrap.evaluation import draw_blame
from effectwrap.evaluation.masks.panels import MAX_IMAGES, MAX_STRIPS, render_rows
from effectwrap.exploration.images import BLAMED_COLOR, DELAYED_COLOR
from effectwrap.offline import iterate_steps
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import Wrapping
from tests.toys import (
    FAST_SETTINGS,
    Noise,
    Walker,
    run_random_steps,
    snapshot_state,
)

IMAGE, PAIR = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(-1, 1, (2,))


def draw_step(env, path=None):
    """Return the figure of one transition of `env`, and that transition."""
    step = next(iterate_steps(env))
    return draw_blame(ControlledEffectBonus(env, FAST_SETTINGS), [step], path), step


def make_bonus_over_representation():
    return ControlledEffectBonus(CausalRepWrapper(Walker(), FAST_SETTINGS), FAST_SETTINGS)


def get_labels(figure):
    return [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]


def get_values(axes):
    return [float(text.get_text()) for text in axes.texts]


@pytest.mark.parametrize(
    ("space", "expected_labels"),
    [
        (PAIR, ["[0]", "[1]"]),
        (spaces.Discrete(5), ["observation"]),
        (spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]), ["0", "1[0]", "1[1]"]),
        (
            spaces.Dict(arm=spaces.Dict(xy=PAIR), front=IMAGE, mission=spaces.Text(5), top=IMAGE),
            ["front", "top", "arm.xy[0]", "arm.xy[1]"],
        ),
        (spaces.Dict({"a" * 50 + "z": spaces.Discrete(2)}), ["a" * 11 + "…" + "a" * 11 + "z"]),
    ],
)
def test_every_numeric_part_is_labeled(space, expected_labels):
    assert get_labels(draw_step(Noise(space))[0]) == expected_labels


@pytest.mark.parametrize(
    "space", [PAIR, spaces.Discrete(9, start=-2), spaces.MultiDiscrete([4, 7], start=[1, 10])]
)
def test_strips_show_the_observation_and_its_explanation(space):
    env = ControlledEffectBonus(Noise(space), FAST_SETTINGS)
    run_random_steps(env, 40)
    before, action, after, *_ = step = next(iterate_steps(Noise(space)))
    explanation = env.explain(before, action, after)
    expected = np.reshape(
        [after, after - before, explanation.normal, explanation.controlled], (4, -1)
    )
    values = [get_values(axes) for axes in draw_blame(env, [step]).axes[:4]]
    np.testing.assert_allclose(values, expected, rtol=1e-3, atol=1e-6)


def test_strips_show_the_latest_frame_of_a_stack():
    figure, step = draw_step(FrameStackObservation(Walker(), 3))
    assert get_values(figure.axes[0]) == pytest.approx(step.next_observation[-1], rel=1e-3)


def test_grouped_strip_shows_the_peak_and_any_blame():
    layout = Layout(spaces.Box(-9, 9, (2 * MAX_STRIPS,)), Wrapping())
    values, (delayed_mask, mask) = (
        np.zeros(2 * MAX_STRIPS),
        np.eye(2 * MAX_STRIPS, dtype=bool)[[1, 2]],
    )
    values[:2] = 3, -5
    ((row,),) = render_rows(layout, [[[values]] * 4 + [[delayed_mask], [mask]]])
    assert row.labels[:2] == ["[0] … [1]", "[2] … [3]"]
    assert row.values[0, :2].tolist() == [-5, 0]
    np.testing.assert_array_equal(row.panels[-1][:3, 0], [DELAYED_COLOR, BLAMED_COLOR, [0.3] * 3])


@pytest.mark.parametrize(
    ("entries", "image_count", "first_label", "last_label"),
    [
        ({f"k{i:03}": PAIR for i in range(200)}, 0, "k000[0] … k008[1]", "k198[0] … k199[1]"),
        ({"a": spaces.Discrete(2), "b": spaces.Box(0, 1, (230,))}, 0, "a", "b[220] … b[229]"),
        (dict.fromkeys("abcde", IMAGE), MAX_IMAGES, "a", "e[7, 5, 1] … e[7, 7, 2]"),
    ],
)
def test_large_dict_is_grouped(entries, image_count, first_label, last_label):
    labels = get_labels(draw_step(Noise(spaces.Dict(entries)))[0])
    assert len(labels) <= image_count + MAX_STRIPS
    assert (labels[0], labels[-1]) == (first_label, last_label)


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_keys_are_not_parsed_as_mathtext(suffix, tmp_path):
    space = spaces.Dict({r"$\bad{$": IMAGE, "$_$": spaces.Discrete(2)})
    figure, _ = draw_step(Noise(space), tmp_path / f"blame{suffix}")
    assert get_labels(figure) == [r"$\bad{$", "$_$"]


def test_titles_match_the_actions_and_infos_of_a_frozen_wrapper():
    env = ControlledEffectBonus(Walker(), FAST_SETTINGS, scale=2, record=True, train_every=1)
    run_random_steps(env, 300)
    freeze(env)
    steps = list(islice(iterate_steps(env), 4))
    assert any(step.info["intrinsic_reward"] for step in steps)
    assert [subfigure.get_suptitle() for subfigure in draw_blame(env, steps).subfigs] == [
        f"Step {number}: action {step.action}, bonus {step.info['intrinsic_reward']:.3g}, "
        f"novelty {step.info['novelty']:.3g}"
        for number, step in enumerate(steps, 1)
    ]


def test_title_abbreviates_a_long_action():
    figure, step = draw_step(Noise(action_space=spaces.Box(-1, 1, (100,))))
    title = figure.subfigs[0].get_suptitle()
    assert title.startswith(f"Step 1: action [{step.action[0]:.3g}, ")
    assert "…], bonus" in title


def test_rollout_of_the_model_itself_changes_no_state():
    run_random_steps(env := make_bonus_over_representation(), 40)
    expected_state = snapshot_state(env)
    draw_blame(env, env)
    assert snapshot_state(env) == expected_state
    assert get_mode(env) == "auto"


def test_agent_can_act_in_a_new_env_with_a_representation():
    agent = A2C("MlpPolicy", env := make_bonus_over_representation(), seed=0).learn(40)
    source, expected_state = CausalRepWrapper(Walker(), FAST_SETTINGS), snapshot_state(env)
    figure = draw_blame(
        env, source, steps=2, policy=lambda observation: agent.predict(observation)[0]
    )
    assert get_labels(figure) == ["[0]", "[1]", "[2]", "[3]"] * 2
    assert snapshot_state(env) == expected_state


def test_gif_and_mp4_contain_the_same_frames(tmp_path):
    env = ControlledEffectBonus(Walker(), FAST_SETTINGS)
    for name in ("blame.gif", "videos/blame.MP4"):
        draw_blame(env, Walker(), tmp_path / name, steps=3)
    metadata, *frames = read_frames(str(tmp_path / "videos/blame.MP4"))
    with Image.open(tmp_path / "blame.gif") as animation:
        assert (metadata["size"], metadata["fps"]) == (animation.size, 4)
        assert len(set(frames)) == animation.n_frames == 3
        animation.seek(2)
        expected_pixels = np.asarray(animation.convert("RGB"), float).ravel()
    assert np.abs(np.frombuffer(frames[2], np.uint8) - expected_pixels).mean() < 5


def test_unwritable_mp4_path_raises(tmp_path):
    (path := tmp_path / "blame.mp4").mkdir()
    with pytest.raises(OSError, match=r"blame\.mp4"):
        draw_step(Walker(), path)


def test_only_mp4_requires_imageio_ffmpeg(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    draw_step(Walker(), tmp_path / "blame.gif")
    with pytest.raises(gym.error.DependencyNotInstalled, match=r"pip install .*imageio-ffmpeg"):
        draw_step(Walker(), tmp_path / "blame.mp4")


def test_empty_source_is_rejected():
    with pytest.raises(ValueError, match="source is empty"):
        draw_blame(ControlledEffectBonus(Walker()), [])
