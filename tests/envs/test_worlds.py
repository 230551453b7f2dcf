import pickle
import sys
import zlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from effectwrap import ControlledEffectBonus, make, metrics, search_states
from tests.envs.test_make import step_path
from tests.toys import FAST_SETTINGS, run_random_steps

GAMES = ["Spiders", "Clusters", "SparseClusters", "Lights", "Empty"]


@pytest.fixture
def griddly():
    pytest.importorskip("griddly")


def make_and_reset(name, **keywords):
    env = make(name, **keywords)
    env.reset(seed=0)
    return env


def find_cells(env, name):
    world = env.unwrapped
    return np.argwhere(world.planes[np.equal(world.plane_names, name)].any(0)).tolist()


@pytest.mark.parametrize("observation", ["pixels", "symbolic"])
@pytest.mark.parametrize("name", GAMES)
def test_game_passes_env_checker_and_is_seeded_and_picklable(name, observation):
    env = make(name, observation=observation, distractor=True)
    check_env(env.unwrapped)
    assert observation == "symbolic" or env.observation_space.shape == (64, 64, 3)
    frames = [np.array([step[0] for step in run_random_steps(env, 60, seed)]) for seed in (1, 1, 2)]
    assert np.array_equal(frames[0], frames[1])
    assert not np.array_equal(frames[0], frames[2])
    assert (frames[0][1:] != frames[0][:-1]).any()  # no observation aliases the engine's buffer
    assert pickle.loads(pickle.dumps(env.unwrapped)).observation_space == env.observation_space


def test_actions_are_stay_left_right_up_down():
    env, visited = make_and_reset("Empty"), []
    for letter in ".<>^v":
        step_path(env, letter)
        visited += find_cells(env, "agent")
    assert visited == [[5, 6], [5, 5], [5, 6], [4, 6], [5, 6]]


def test_spider_and_gem_terminate_with_opposite_rewards():
    env = make_and_reset("Spiders", observation="symbolic")
    terminal_states = [
        (step[1], step[0][-1].any(), step[0][4].any())
        for step in run_random_steps(env, 1500)
        if step[2]
    ]
    assert set(terminal_states) == {(1, True, True), (-1, False, True)}  # reward, agent, walls


def test_box_pushed_to_block_is_rewarded_and_becomes_block():
    env = make_and_reset("Clusters")
    rewards = [step[1] for step in step_path(env, "^^^<<<")]
    assert rewards == [0, 0, 0, 0, 0, 1]
    assert find_cells(env, "red_block") == [[2, 2], [2, 3]]
    masks = env.unwrapped.entity_masks()
    assert masks["box"].any()
    assert not masks["agent"].any()


def test_spikes_terminate_the_episode():
    assert step_path(make_and_reset("Clusters"), ">>>>^")[-1][1:3] == (-1, True)


def test_sparse_clusters_rewards_only_completed_colors():
    env = make_and_reset("SparseClusters")
    place_one, lose_one, lose_the_last = "^^^<<<", "vv<<<", "v" + ">" * 7 + "vvv"
    rewards = [
        sum(step[1] for step in step_path(env, p)) for p in (place_one, lose_one, lose_the_last)
    ]
    assert rewards == [0, -0.01, 1 - 0.01]
    assert find_cells(env, "red_box") == []


def test_button_switches_light_on_in_the_same_step():
    env = make_and_reset("Lights")
    assert step_path(env, "^^<")[-1][1:3] == (1, False)
    assert (find_cells(env, "blue_lit"), find_cells(env, "green_lit")) == ([[1, 9]], [])
    masks = env.unwrapped.entity_masks()
    assert {name: mask.any() for name, mask in masks.items()} == {
        "button": True,
        "light": True,
        "agent": False,
    }
    assert step_path(env, ">vvvv")[-1][1:3] == (1, True)


@pytest.mark.parametrize("name", ["Clusters", "Lights"])
def test_the_distractor_moves_but_changes_nothing_else(name):
    plain, distracted = (
        np.array(
            [
                step[0]
                for step in run_random_steps(
                    make(name, observation="symbolic", distractor=flag), 3000
                )
            ]
        )
        for flag in (False, True)
    )
    np.testing.assert_array_equal(plain[:, 4:], distracted[:, 4:])
    assert not plain[:, :4].any()
    assert (distracted[1:, :4] != distracted[:-1, :4]).any((1, 2, 3)).mean() > 0.7


def test_controlled_mask_excludes_only_distractor_changes():
    for distractor in (False, True):
        env = make("Clusters", distractor=distractor)
        before, _ = env.reset(seed=0)
        mismatch_count = 0
        for letter in "^^^<<<v":
            after = step_path(env, letter)[0][0]
            mismatch_count += ((after != before) != env.unwrapped.controlled_mask()).sum()
            before = after
        assert (mismatch_count > 0) == distractor


@pytest.mark.parametrize(
    ("version", "message"),
    [((3, 11, 0), "pip install"), ((3, 13, 0), "wheels only for CPython 3.11")],
)
def test_missing_griddly_error_depends_on_python_version(monkeypatch, version, message):
    from effectwrap.envs.worlds import griddly_engine

    monkeypatch.setitem(sys.modules, "griddly", None)
    monkeypatch.setattr(
        griddly_engine, "sys", type("sys", (), {"version_info": version, "platform": "linux"})
    )
    with pytest.raises(gym.error.DependencyNotInstalled, match=message):
        make("Spiders", engine="griddly")


def test_search_solves_a_world_without_pickles():
    archive = search_states(make("Lights", distractor=True), 2500, progress=False)
    assert archive.best_returns[0] == 2
    assert not archive.search.holds_pickles


@pytest.mark.parametrize("name", GAMES)
def test_both_engines_give_the_same_episodes(griddly, name):
    options = {"observation": "symbolic", "distractor": True}
    ours, theirs = (
        run_random_steps(make(name, engine=engine, **options), 8000)
        for engine in ("numpy", "griddly")
    )
    np.testing.assert_array_equal([step[0] for step in ours], [step[0] for step in theirs])
    assert [step[1:4] for step in ours] == [step[1:4] for step in theirs]


def test_griddly_engine_keeps_its_frames(griddly):
    frames = [step[0] for step in run_random_steps(make("Spiders", engine="griddly"), 20)]
    assert zlib.crc32(np.array(frames).tobytes()) == 1816918197  # of 0.2.0's frames


def test_wrappers_learn_on_one_of_griddlys_own_games(griddly):
    from griddly import GymWrapper
    from shimmy import GymV21CompatibilityV0

    (game := GymWrapper("Single-Player/GVGAI/sokoban.yaml")).reset()
    env = ControlledEffectBonus(GymV21CompatibilityV0(env=game), FAST_SETTINGS, channels="first")
    bonuses = [step[4]["intrinsic_reward"] for step in run_random_steps(env, 300)]
    assert metrics(env)["cen_updates"] > 0
    assert max(bonuses) > 0
