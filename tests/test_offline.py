"""Collecting a dataset, and fitting CEN to it."""

import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation
from PIL import Image

from effectwrap import (
    ControlledEffectBonus,
    InterventionCurriculum,
    Stage,
    Variable,
    collect,
    fit_cen,
    make,
    save,
)
from effectwrap.evaluation import draw_blame, ground_truth, mask_f1
from effectwrap.evaluation.masks.plots import PANEL_TITLES
from tests.toys import Counter, Walker, run_random_steps, snapshot_state

pytestmark = pytest.mark.slow


def make_maze():
    return make("KeyDoor", observation="pixels")


@pytest.fixture(scope="module")
def model():
    return fit_cen(collect(make_maze(), 3000, progress=False), 800, progress=False)


def test_fitted_model_does_not_blame_distractors(model):
    score = mask_f1(model, ground_truth(make_maze(), 200, seed=1))["controlled"]
    assert score.every_changed_pixel < 0.4
    assert score.f1 > 0.75


@pytest.mark.parametrize("frozen", [True, False])
def test_wrapper_loads_a_fitted_checkpoint(model, frozen, tmp_path):
    save(model, tmp_path / "cen.safetensors")
    env = ControlledEffectBonus(make_maze(), checkpoint=tmp_path / "cen.safetensors", frozen=frozen)
    examples = list(ground_truth(make_maze(), 20))
    scores = mask_f1(lambda *transition: env.explain(*transition).mask, examples)
    assert scores == mask_f1(model, examples) == mask_f1(env, examples)
    assert any(step[4]["intrinsic_reward"] for step in run_random_steps(env, 2100))
    assert (snapshot_state(env) == snapshot_state(model)) == frozen
    assert (env.component.learner.updates == model.learner.updates) == frozen


def test_dataset_skips_intervened_steps_and_stores_each_frame_once():
    def make_env():
        stage = Stage(Variable("dummy_value", (0, 1)), step=3)
        return FrameStackObservation(InterventionCurriculum(Counter(lengths=(6, 1)), stage), 2)

    data = collect(make_env(), 14, progress=False)
    batch = data.get_batch(np.arange(len(data)))
    steps = [[0, 0], [0, 1], [1, 2], [3, 4], [4, 5], [0, 0]] * 2  # the step from 3 is intervened on
    assert batch.before[0][..., 2].tolist() == steps
    assert (batch.after[0][:, -1] - batch.before[0][:, -1] == [0, 0, 1]).all()
    assert len(data.frames[0]) == len(data) + 2 * 6  # plus two initial frames in each sequence


def test_collect_and_fit_show_progress_bars(capsys):
    fit_cen(collect(Walker(), 5), 3)
    stderr = capsys.readouterr().err
    assert "Collecting: 100%" in stderr
    assert "Fitting CEN: 100%" in stderr


def test_collect_rejects_an_oversized_dataset_before_stepping():
    with pytest.raises(ValueError, match="Collect at most"):
        collect(make_maze(), 10**9)


def test_fit_rejects_layout_settings():
    with pytest.raises(ValueError, match="to collect"):
        fit_cen(collect(Walker(), 5, progress=False), frame_stack=2)


def test_blame_figure_highlights_the_mask_and_is_saved(model, tmp_path):
    env = make_maze()
    before, _ = env.reset(seed=1)
    after = env.step(2)[0]
    figure = draw_blame(model, [(before, 2, after)], tmp_path / "blame.png")
    assert tuple(axes.get_title() for axes in figure.axes) == PANEL_TITLES
    highlighted = figure.axes[-1].images[0].get_array()[..., 1] == 1
    np.testing.assert_array_equal(highlighted, model.explain(before, 2, after).mask.any(-1))
    assert highlighted.any()
    assert Image.open(tmp_path / "blame.png").format == "PNG"
    draw_blame(model, env, tmp_path / "blame.GIF", steps=3)
    assert Image.open(tmp_path / "blame.GIF").n_frames == 3
