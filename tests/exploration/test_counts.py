"""Count-based novelty, with every change attributed to the agent."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from effectwrap import ControlledEffectBonus, freeze
from effectwrap.cen.image_view import ImageView
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import Wrapping
from tests.toys import FAST_SETTINGS


class FramePlayback(gym.Env):
    """Returns the frames in `options["frames"]` as its observations, in order."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.frames = iter(options["frames"])
        return next(self.frames), {}

    def step(self, action):
        return next(self.frames), 0.0, False, False, {}


def create_grid_encoding(shape, dtype, agent, background=0):
    def encode(row, column):
        grid = np.full(shape, background, dtype)
        grid[row, column] = agent
        return grid

    return spaces.Box(0, 255, shape, dtype), encode


ENCODINGS = {
    "planes": create_grid_encoding((5, 5, 1), np.uint8, 1),
    "close codes": create_grid_encoding((25, 25), np.int64, 201, background=200),
    "floats": create_grid_encoding((20, 20), np.float32, 0.3),
    "flat": (spaces.Box(0, 1, (25,)), lambda r, c: np.eye(25, dtype="f")[5 * r + c]),
    "coordinates": (spaces.Box(0, 9, (2,)), lambda r, c: np.array([r, c], "f")),
    "large offset": (spaces.Box(0, 1e7, (2,), float), lambda r, c: 1e6 + np.array([r, c]) / 1e3),
    "category": (spaces.Discrete(25), lambda r, c: 5 * r + c),
    "two parts": (
        spaces.Dict(row=spaces.Discrete(5), column=spaces.Box(0, 9, (1,))),
        lambda r, c: {"row": r, "column": np.array([c], "f")},
    ),
}


def create_playback_env(encoding):
    """Return the env, and a function from an episode's cells to each step's novelty."""
    space, encode = ENCODINGS[encoding]
    env = ControlledEffectBonus(
        FramePlayback(space), FAST_SETTINGS, blame="none", record=True, channels="last"
    )

    def run_episode(*cells, action=0):
        env.reset(options={"frames": [encode(*cell) for cell in cells]})
        return [env.step(action)[4]["novelty"] for _ in cells[1:]]

    return env, run_episode


@pytest.mark.parametrize("encoding", ENCODINGS)
@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=25))
def test_state_is_rewarded_once_per_episode_for_any_path_and_encoding(encoding, path):
    _, run_episode = create_playback_env(encoding)
    run_episode((2, 2), (2, 3))  # so that the path need not begin on the background
    is_first = [cell not in path[:index] for index, cell in enumerate(path)]
    assert [novelty > 0 for novelty in run_episode(*path)] == is_first[1:]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_novelty_decreases_with_event_and_state_counts(encoding):
    _, run_episode = create_playback_env(encoding)
    novelties = [run_episode((0, 0), (0, 1))[0] for _ in range(4)]
    np.testing.assert_allclose(novelties, [1, 1 / 2, 1 / 3, 1 / 4], 1e-6)
    assert run_episode((0, 0), (0, 1), action=1) == pytest.approx([5**-0.25])
    assert run_episode((0, 0), (0, 2)) == [1]


@pytest.mark.parametrize("encoding", ["coordinates", "two parts"])
def test_new_combination_of_visited_values_has_higher_novelty(encoding):
    env, run_episode = create_playback_env(encoding)
    for _ in range(80):
        run_episode((0, 0), (1, 1)), run_episode((0, 0), (2, 2))
    freeze(env)
    assert run_episode((0, 0), (1, 2))[0] == pytest.approx(3 * run_episode((0, 0), (1, 1))[0])


def test_continuous_values_are_binned_so_that_jitter_is_not_novel():
    _, run_episode = create_playback_env("coordinates")
    for cells in np.random.default_rng(0).uniform(0, 9, (100, 2, 2)):
        run_episode(*cells)
    novelties = run_episode((0, 0), (4, 4), (4.01, 3.99), (6, 4))
    assert [novelty > 0 for novelty in novelties] == [True, False, True]


def test_dimension_that_crosses_its_range_in_a_step_has_few_bins():
    _, run_episode = create_playback_env("coordinates")
    rng = np.random.default_rng(0)
    for _ in range(4):
        run_episode(*np.c_[np.linspace(0, 9, 200), rng.uniform(0, 9, 200)])
    values = np.linspace(0, 9, 40)
    slow, fast = (
        run_episode(*cells) for cells in (np.c_[values, 0 * values], np.c_[0 * values, values])
    )
    assert np.count_nonzero(slow) > 3 * np.count_nonzero(fast) > 0


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 3), st.randoms())
def test_element_locations_invert_scatter_values(height, width, channels, random):
    space = spaces.Box(0, 255, (height, width, channels), np.uint8)
    view = ImageView(Layout(space, Wrapping(), "last").parts[0])
    element = random.randrange(height * width * channels)
    values = np.zeros((view.patch_count, view.element_count), bool)
    values[tuple(view.locations[element])] = True
    frames = view.scatter_values(values, view.get_all_tokens(1), 1)
    assert np.flatnonzero(frames).tolist() == [element]
