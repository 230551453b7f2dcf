"""A wrapper stack either preserves the outputs, or is rejected with an error that has a hint."""

import copy
import pickle

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from effectwrap import CausalRepWrapper, ControlledEffectBonus, InterventionCurriculum, make, vector
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, make_learner_stack, run_random_steps

LARGE_BONUS_SETTINGS = FAST_SETTINGS | {"learning_rate": 0.02, "train_every": 2, "scale": 100.0}


def make_bonus_env():
    return ControlledEffectBonus(Walker(), LARGE_BONUS_SETTINGS)


def test_task_weight_zero_removes_the_task_reward():
    steps = run_random_steps(
        ControlledEffectBonus(Walker(), LARGE_BONUS_SETTINGS, task_weight=0), 100
    )
    assert any(reward for _, reward, *_ in steps)
    for _, reward, _, _, info in steps:
        assert (reward, info["extrinsic_reward"]) == (info["intrinsic_reward"], 1)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: ControlledEffectBonus(make_learner_stack()), "apply it twice"),
        (lambda: CausalRepWrapper(make_learner_stack()), "apply it twice"),
        (lambda: InterventionCurriculum(InterventionCurriculum(make("CartPole-v1"))), "twice"),
        (lambda: VecControlledEffectBonus(DummyVecEnv([make_bonus_env])), "apply it twice"),
        (
            lambda: VecControlledEffectBonus(SubprocVecEnv([make_bonus_env], "fork")),
            "apply it twice",
        ),
        (lambda: vector.ControlledEffectBonus(SyncVectorEnv([make_bonus_env])), "apply it twice"),
        (lambda: VecControlledEffectBonus(VecNormalize(make_vec_env(Walker))), "outermost"),
        (lambda: VecCausalRep(VecNormalize(make_vec_env(Walker))), "outermost"),
        (lambda: ClipRewardEnv(CausalRepWrapper(make_bonus_env())).reset(), "into \\+1"),
        (lambda: DummyVecEnv([lambda: ClipRewardEnv(make_bonus_env())]).reset(), "into \\+1"),
    ],
)
def test_invalid_stacks_are_rejected(make_env, message):
    with pytest.raises(ValueError, match=message):
        make_env()


def test_atari_preprocessing_outside_the_representation_is_rejected():
    env = CausalRepWrapper(
        ale_py.AtariEnv("pong", frameskip=1, obs_type="grayscale"), FAST_SETTINGS
    )
    env.observation_space = env.env.observation_space  # passes AtariPreprocessing's space check
    with pytest.raises(ValueError, match="would drop the representation"):
        AtariPreprocessing(env).reset()


def test_her_works_with_the_representation():
    def train_agent(wrapper):
        env = wrapper(BitFlippingEnv(4, max_steps=4), FAST_SETTINGS)
        options = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 20, "buffer_size": 99}
        return DQN("MultiInputPolicy", env, **options).learn(40)

    assert "causal_rep" in train_agent(CausalRepWrapper).replay_buffer.observations


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: ControlledEffectBonus(make_vec_env(Walker)), "effectwrap.sb3.VecControlled"),
        (lambda: CausalRepWrapper(gym.make_vec("CartPole-v1")), "effectwrap.vector.CausalRep"),
        (lambda: VecCausalRep(Walker()), "effectwrap.CausalRepWrapper"),
        (lambda: ControlledEffectBonus("MZR"), "effectwrap.make"),
    ],
)
def test_wrong_env_api_error_names_the_matching_wrapper(make_env, message):
    with pytest.raises(TypeError, match=message):
        make_env()


def test_one_learner_per_env_warns():
    with pytest.warns(UserWarning, match="trains a ControlledEffectBonus of its own"):
        make_vec_env(make_bonus_env, 2).reset()


def test_step_before_reset_raises():
    env = Walker()
    env.reset()
    with pytest.raises(RuntimeError, match="reset"):
        CausalRepWrapper(env).step(0)


@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copied_env_gives_the_same_outputs_as_the_original(copy_env):
    env = make_learner_stack(Walker())
    run_random_steps(env, 30)
    clone = copy_env(env)
    np.testing.assert_array_equal(
        run_random_steps(clone, 40)[-1][0], run_random_steps(env, 40)[-1][0]
    )
