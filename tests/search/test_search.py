"""`search_states`: its cells, its budget, and its archive."""

import json
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.exploration.search_envs import StepListener, make_game
from benchmarks.exploration.variants import DeepSea
from effectwrap import (
    CheckpointError,
    ControlledEffectBonus,
    PathCurriculum,
    StateArchive,
    make,
    search_states,
)
from effectwrap.search.cells import UNRECOVERABLE
from tests.search.helpers import Ledge, replay_path

search = partial(search_states, progress=False)


def get_positions(archive):
    return sorted(cell.features[:2].tolist() for cell in archive.search.table.cells)


def test_search_finds_a_reward_that_random_play_cannot():
    archive = search(DeepSea(20), 8000)
    assert archive.best_returns == [pytest.approx(0.99)]
    assert replay_path(DeepSea(20), archive) == archive.best_paths[0].rewards.tolist()


def test_each_square_of_a_grid_is_its_own_cell():
    env, archive = DeepSea(20), search(DeepSea(20), 3000)
    for cell in archive.search.table.cells:
        observations = [env.reset()[0], *(env.step(action)[0] for action in cell.actions)]
        assert observations[-1].argmax() == cell.features.argmax()


def test_every_step_is_counted_and_is_taken_on_a_copy():
    (env := Ledge()).reset(seed=3)
    stepped = []
    archive = search(lambda: StepListener(Ledge(), stepped.append), 1500)
    assert 1480 <= len(stepped) == archive.steps <= 1500
    search(wrapped := ControlledEffectBonus(env), 200)
    assert (env.position, wrapped.component.learner.transitions) == (0, 0)
    assert env.np_random.normal() == np.random.default_rng(3).normal(size=2)[1]


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([(5, 0), (0.01, 0), (200, -1), (1, 0.0)]))
def test_best_path_reaches_the_goal_without_loops(seed, rewards):
    make_env = partial(Ledge, 6, *rewards, fall_steps=10**6)
    archive = search(make_env, 2000, seed=seed, cells=lambda x: (x[0], x[1] > 0))
    (path, *_), returns = archive.best_paths, replay_path(make_env(), archive)
    assert (returns[-1], sum(returns)) == (sum(rewards), path.total_reward)
    assert (np.diff(path.features[:-1, 0]) > 0).all()


def test_goal_that_only_ends_a_cost_per_step_is_found():
    archive = search("CliffWalking-v1", 1500)
    assert archive.best_paths[0].features[-1].argmax() == 47


def test_cells_ignore_a_distractor_that_downscaling_counts():
    def count_cells(cells, spiders):
        return len(
            search(make("KeyDoor", observation="pixels", spiders=spiders), 1000, cells=cells)
        )

    assert count_cells("controlled", 6) < 3 * count_cells("controlled", 0)
    assert count_cells("downscale", 6) > 5 * count_cells("downscale", 0)


def test_cells_ignore_noise_in_a_vector():
    archive = search(Ledge(), 2000)
    assert archive.search.table.scales[0, 2] == 0
    assert len(archive) <= 12 * 4


def test_cell_count_grows_slower_than_the_steps_in_a_large_state_space():
    assert len(search("Ant-v5", 3000)) < 3000 / 2.5


@pytest.mark.parametrize("lives", [0, 3])
def test_unrecoverable_states_are_given_up_and_no_path_loses_a_life(lives):
    archive = search(Ledge(6, lives=lives), 3000, cells=lambda x: x[:2])
    cells = archive.search.table.cells
    assert {cell.lives for cell in cells} == {lives}
    unrecoverable = [cell for cell in cells if cell.outcome == UNRECOVERABLE]
    assert unrecoverable
    assert all(cell.features[1] > 0 for cell in unrecoverable)
    assert archive.best_paths[0].actions.tolist() == [1] * 6


def test_search_is_repeatable_and_resumes_from_its_file(tmp_path):
    first = search(Ledge(40), 300, seed=7, save_path=tmp_path / "first")
    resumed = [
        search(Ledge(40), 3000, resume=x) for x in (first, StateArchive.load(tmp_path / "first"))
    ]
    assert resumed[0].steps == pytest.approx(first.steps + 3000, abs=50)
    assert get_positions(resumed[0]) == get_positions(resumed[1])
    assert len(resumed[0]) > len(first)
    with pytest.raises(ValueError, match="resume has cells='controlled'"):
        search(Ledge(40), 100, resume=first, cells=tuple)
    with pytest.raises(ValueError, match="archive is of an env with the layers 'Ledge'"):
        search("KeyDoor", 100, resume=first)


def test_interrupted_search_is_saved(tmp_path):
    steps = iter(range(1500))

    def interrupt(_):
        if next(steps, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(lambda: StepListener(Ledge(), interrupt), 9000, save_path=tmp_path / "partial")
    archive = StateArchive.load(tmp_path / "partial")
    assert archive.steps > 1400
    assert search(lambda: StepListener(Ledge(), id), 999, resume=archive).best_returns == [5]


@pytest.mark.slow
def test_jobs_share_the_budget_and_merge_their_cells():
    archive = search(DeepSea(24), 7000, jobs=2)
    assert 6900 < archive.steps <= 7000
    states = {cell.features.argmax() for cell in archive.search.table.cells}
    assert len(states) == len(archive) > archive.history[3][1]


def test_memory_stays_under_its_cap():
    archive = search("Pendulum-v1", 3000, max_bytes="200 KiB")
    assert 100_000 < sum(cell.count_bytes() for cell in archive.search.table.cells) <= 200 * 1024


@pytest.mark.parametrize(
    "make_env",
    [
        partial(make_game, "MZR", "sprite"),
        partial(make, "Kickball"),
        partial(make, "CartPole-v1"),
        partial(make, "Reacher-v5"),
        partial(make, "Pushing"),
    ],
)
def test_built_in_snapshots_are_exact_and_hold_no_pickles(make_env, tmp_path):
    search(make_env(), 100, save_path=tmp_path / "archive")
    assert len(search(make_env(), 100, resume=StateArchive.load(tmp_path / "archive"))) > 1


class LockedLedge(Ledge):
    """It cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class RestorableLedge(LockedLedge):
    def clone_state(self):
        return self.position, self.fall, self.lives

    def restore_state(self, state):
        self.position, self.fall, self.lives = state


class ForgetfulLedge(RestorableLedge):
    def restore_state(self, state):
        self.fall, self.lives = state[1:]


class UnseededLedge(Ledge):
    def get_observation(self):
        return np.float32([self.position, self.fall, np.random.default_rng().normal()])


def test_env_may_define_two_methods():
    assert search(RestorableLedge, 2000).best_returns == [5]


@pytest.mark.parametrize("make_env", [LockedLedge, ForgetfulLedge, UnseededLedge])
@pytest.mark.parametrize("seed", range(3))
def test_env_that_cannot_be_restored_is_rejected_at_the_start(make_env, seed):
    with pytest.raises(ValueError, match=r"cannot be (copied|restored).*clone_state"):
        search(make_env, 10**4, seed=seed)


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        ("CartPole-v1", {"cells": "downscale"}, ValueError, "needs an image"),
        ("CartPole-v1", {"cells": "ram"}, ValueError, "cells must be"),
        ("CartPole-v1", {"cells": lambda x: None}, ValueError, "cells returned None"),
        ("CartPole-v1", {"cells": lambda x: {"x": x}}, ValueError, "cells returned"),
        ("CartPole-v1", {"resume": "archive.safetensors"}, TypeError, "StateArchive.load"),
        ("CartPole-v1", {"jobs": 0}, ValueError, "jobs"),
        (make_vec_env("CartPole-v1"), {}, TypeError, "single Gymnasium env"),
    ],
)
def test_bad_arguments_are_rejected(env, options, error, message):
    with pytest.raises(error, match=message):
        search(env, 1000, **options)


class Marker:
    """Records that it was unpickled."""

    load_count = 0

    def __init__(self):
        self.value = 1

    def __setstate__(self, state):
        Marker.load_count += 1
        vars(self).update(state)


def test_file_says_whether_it_holds_pickles_and_opens_them_only_on_request(tmp_path):
    (env := Ledge()).marker = Marker()
    archive = search(env, 200, save_path=(path := tmp_path / "archive.safetensors"))
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["manifest"])["state_archive"][0]["holds_pickles"]
    assert len(StateArchive.load(path, allow_pickle=True)) == len(archive)
    with pytest.raises(CheckpointError, match="allow_pickle=True"):
        StateArchive.load(path)
    archive.search.holds_pickles = False
    archive.save(path)
    with pytest.raises(CheckpointError, match="marked as plain"):
        search(Ledge, 200, resume=StateArchive.load(path))


def test_archive_plots_its_history_and_writes_its_best_path(tmp_path):
    archive = search(gym.make("FrozenLake-v1", render_mode="rgb_array"), 1500)
    cells, returns = (axes.lines[0].get_ydata() for axes in archive.plot(tmp_path / "a.png").axes)
    assert (cells[-1], returns[-1]) == (len(archive), 1)
    archive.save_video(tmp_path / "path.gif")
    assert 6 < Image.open(tmp_path / "path.gif").n_frames <= len(archive.best_paths[0]) + 1
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        search(Ledge(), 2000).save_video(tmp_path / "none.gif")


class Corridor(gym.Env):
    """A dim agent walks right on a large frame, along which a bright look-alike also travels."""

    observation_space = gym.spaces.Box(0, 255, (64, 64), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position = self.time = 0
        return self.draw_frame(), {}

    def step(self, action):
        self.position, self.time = max(self.position + int(action) - 1, 0), self.time + 1
        has_arrived = self.position == 14
        return self.draw_frame(), float(has_arrived), has_arrived, self.time == 200, {}

    def draw_frame(self):
        frame = np.zeros((64, 64), np.uint8)
        for position, intensity in ((self.position, 100), ((self.time + 18) % 20, 255)):
            frame[30:36, 4 * position : 4 * position + 4] = intensity
        return frame


def test_look_alike_passes_no_waypoint_for_the_agent():
    archive = search(Corridor(), 3000)
    waypoint_count = len(archive.best_paths[0].snapshots)
    assert waypoint_count > 4
    env = PathCurriculum(Corridor(), archive)
    for action, step_count, expected in ((1, 60, 0), (2, 14, waypoint_count)):
        env.reset(seed=0)
        assert [env.step(action)[-1]["waypoint"] for _ in range(step_count)][-1] == expected
