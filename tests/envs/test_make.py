import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from effectwrap import make
from effectwrap.envs.keydoor import AGENT, DOOR, KEY, SPIDER
from tests.toys import run_random_steps

ACTIONS = {letter: action for action, letter in enumerate(".<>^v")}
TO_THE_KEY = "vvv" + ">" * 8 + "^^>>>"
TO_THE_DOOR = "v" * 7 + "<<"
TO_THE_GOAL = "<^" + "<" * 8 + "vv"


def step_path(env, path):
    return [env.step(ACTIONS[letter]) for letter in path]


def test_keydoor_rewards_the_goal_after_key_and_door():
    env = make("KeyDoor")
    env.reset(seed=0)
    steps = step_path(env, TO_THE_KEY + TO_THE_DOOR + TO_THE_GOAL)
    assert [step[1:3] for step in steps] == [(0, False)] * 36 + [(1, True)]
    assert not steps[-1][0][[KEY, DOOR]].any()


def test_keydoor_door_blocks_agent_without_key():
    env = make("KeyDoor")
    env.reset(seed=0)
    observation = step_path(env, TO_THE_KEY[:-1] + "v>" + "v" * 6 + "<<<<")[-1][0]
    assert np.argwhere(observation[AGENT]).tolist() == [[9, 11]]
    assert observation[DOOR].any()


def test_keydoor_truncates_at_200_steps_and_spiders_ignore_actions():
    env = make("KeyDoor")
    env.reset(seed=0)
    noop_steps = step_path(env, "." * 200)
    assert [step[3] for step in noop_steps] == [False] * 199 + [True]
    assert max(step[0][SPIDER].sum() for step in noop_steps) == 6
    np.testing.assert_array_equal(
        [s[0][SPIDER] for s in run_random_steps(env, 200)], [s[0][SPIDER] for s in noop_steps]
    )


def test_keydoor_controlled_mask_marks_agent_and_key():
    symbolic, pixels = make("KeyDoor"), make("KeyDoor", observation="Pixels")
    for env in (symbolic, pixels):
        env.reset(seed=0)
        step_path(env, ".")
        assert not env.unwrapped.controlled_mask().any()
        step_path(env, TO_THE_KEY)
    expected = [[KEY, 2, 12], [AGENT, 2, 11], [AGENT, 2, 12]]
    assert np.argwhere(symbolic.unwrapped.controlled_mask()).tolist() == expected
    assert np.argwhere(pixels.unwrapped.controlled_mask().any(2)[::5, ::5]).tolist() == [
        [2, 11],
        [2, 12],
    ]


@pytest.mark.parametrize("name", ["KeyDoor", "Kickball"])
def test_out_of_range_action_is_rejected(name):
    env = make(name)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action must be an integer from 0 to 4, not 5"):
        env.step(5)


@pytest.mark.parametrize("observation", ["symbolic", "pixels"])
def test_keydoor_passes_env_checker(observation):
    check_env(make("KeyDoor", observation=observation).unwrapped)


@pytest.mark.parametrize(
    "name", ["MZR", "mzr", "effectwrap/MZR-v0", "ALE/MontezumaRevenge-v5", "ale/montezumarevenge"]
)
@pytest.mark.slow
def test_mzr_aliases_create_the_preprocessed_game(name):
    env = make(name)
    assert env.observation_space == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    first = env.reset(seed=0)[1]["episode_frame_number"]
    assert env.step(0)[4]["episode_frame_number"] == first + 4


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("MontezumaRevenge", {}),
        ("Breakout", {"grayscale": False, "frame_skip": 3, "screen_size": 64}),
    ],
)
def test_atari_preprocessing_matches_gymnasium(game, options):
    env = make(f"ALE/{game}-v5", max_num_frames_per_episode=402, **options)
    raw_env = gym.make(f"ALE/{game}-v5", frameskip=1, max_num_frames_per_episode=402)
    reference_options = {key.replace("scale", "scale_obs"): value for key, value in options.items()}
    reference = gym.wrappers.AtariPreprocessing(raw_env, **reference_options)
    for actual, expected in zip(
        run_random_steps(env, 300), run_random_steps(reference, 300), strict=True
    ):
        assert np.abs(actual[0][-1].astype(int) - expected[0]).max() <= 1
        assert actual[1:] == expected[1:]


@pytest.mark.parametrize(
    ("name", "options"), [("ALE/Backgammon", {}), ("MZR", {"continuous": True})]
)
def test_atari_supports_action_spaces_without_discrete_noop(name, options):
    assert run_random_steps(make(name, **options), 3)[-1][0].shape == (4, 84, 84)


def test_make_accepts_gymnasium_ids():
    assert make("cartpole-v1", max_episode_steps=5).spec.max_episode_steps == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("KeyDor", "Did you mean 'KeyDoor'"),
        ("CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("ALE/Pnog-v5", "Did you mean 'ALE/Pong-v5'"),
        ("Montezuma", "Did you mean 'MZR'"),
        ("zzz", "Choose from: MZR, KeyDoor"),
    ],
)
def test_unknown_name_error_suggests_closest_match(name, message):
    with pytest.raises(ValueError, match=message):
        make(name)


@pytest.mark.parametrize("name", ["MZR", "ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_missing_ale_error_names_the_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(gym.error.DependencyNotInstalled, match="pip install ale-py"):
        make(name)


@pytest.mark.slow
def test_import_registers_ale_ids_and_loads_no_extra():
    extras = {"griddly", "causal_world", "shimmy", "sb3_contrib"}
    script = f"""
import sys, gymnasium, effectwrap, effectwrap.evaluation
assert not {extras} & set(sys.modules)
assert "FreewayNoFrameskip-v4" in gymnasium.registry
"""
    subprocess.run([sys.executable, "-c", script], check=True)
