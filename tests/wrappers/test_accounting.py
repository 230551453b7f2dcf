"""Monitors record the task's return, at any position, while the agent receives the bonus."""

import copy
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from effectwrap import (
    CausalRepWrapper,
    ControlledEffectBonus,
    InterventionCurriculum,
    make,
    save,
    vector,
)
from effectwrap.sb3 import EffectCallback, VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, run_random_steps, run_random_vec_steps

LARGE_BONUS_SETTINGS = FAST_SETTINGS | {
    "learning_rate": 0.02,
    "train_every": 2,
    "scale": 100.0,
    "task_weight": 0.5,
}
pytestmark = pytest.mark.filterwarnings("ignore:The environment is already wrapped")


@pytest.fixture(scope="module")
def pretrained_settings(tmp_path_factory):
    """Settings that load a trained, frozen bonus, which is nonzero from the first step."""
    run_random_steps(env := ControlledEffectBonus(Walker(), LARGE_BONUS_SETTINGS), 200)
    save(env, path := tmp_path_factory.mktemp("bonus") / "state")
    return LARGE_BONUS_SETTINGS | {"checkpoint": path, "frozen": True}


SINGLE_ENV_WRAPPERS = {
    "Monitor": Monitor,
    "Record": partial(wrappers.RecordEpisodeStatistics, stats_key="statistics"),
    "TimeLimit": partial(wrappers.TimeLimit, max_episode_steps=7),
    "Transform": partial(wrappers.TransformReward, func=lambda reward: 3 * reward - 1),
    "Clip": partial(wrappers.ClipReward, max_reward=500),
    "Repeat": partial(MaxAndSkipEnv, skip=2),
    "Autoreset": wrappers.Autoreset,
}


def collect_returns(env, steps=60):
    results = run_random_steps(env, steps)
    logged = [
        [info[k]["r"] for k in ("episode", "statistics") if k in info] for *_, info in results
    ]
    return logged, sum(step[1] for step in results)


@settings(max_examples=80)
@given(
    st.permutations([*SINGLE_ENV_WRAPPERS, "bonus"]),
    st.sets(st.sampled_from(list(SINGLE_ENV_WRAPPERS))),
)
@pytest.mark.slow
def test_logged_returns_exclude_the_bonus_in_any_wrapper_order(pretrained_settings, order, omitted):
    if {"Transform", "Clip"} - omitted:  # with a repeat as well, the stack may be rejected
        omitted = omitted | {"Repeat"}

    def make_env(bonus):
        env = Walker()
        for name in (name for name in order if name not in omitted - {"Monitor"}):
            env = SINGLE_ENV_WRAPPERS.get(name, bonus)(env)
        return env

    (expected, task_reward_sum), (logged, reward_sum) = (
        collect_returns(make_env(bonus))
        for bonus in (gym.Wrapper, partial(ControlledEffectBonus, **pretrained_settings))
    )
    assert logged == expected
    assert reward_sum > task_reward_sum


def test_inner_autoreset_starts_a_new_episode(pretrained_settings):
    env = CausalRepWrapper(
        ControlledEffectBonus(wrappers.Autoreset(Walker(length=3)), pretrained_settings),
        FAST_SETTINGS,
    )
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(8)]
    assert [step[4].get("episode", {}).get("l") for step in steps] == [None, None, 3, None] * 2
    assert steps[3][1] == 0 and not steps[7][0][4:].any()
    assert env.component.learner.transitions == 6
    with pytest.raises(ValueError, match="Put it outside"):
        InterventionCurriculum(wrappers.Autoreset(make("Pendulum-v1")))


def make_bonus_env():
    return ControlledEffectBonus(Walker(), LARGE_BONUS_SETTINGS)


@pytest.mark.parametrize(
    "make_env",
    [
        make_bonus_env,
        lambda: Monitor(make_bonus_env()),
        lambda: wrappers.RecordEpisodeStatistics(make_bonus_env()),
        lambda: wrappers.NormalizeReward(make_bonus_env(), epsilon=1e-12),
        lambda: wrappers.TimeLimit(
            ControlledEffectBonus(Walker(length=99), LARGE_BONUS_SETTINGS), 25
        ),
        lambda: DummyVecEnv([make_bonus_env]),
        lambda: make_vec_env(make_bonus_env),
        lambda: make_vec_env(
            make_bonus_env, vec_env_cls=partial(SubprocVecEnv, start_method="fork")
        ),
        lambda: VecMonitor(DummyVecEnv([make_bonus_env])),
        lambda: VecMonitor(SubprocVecEnv([make_bonus_env], "fork")),
        lambda: VecCausalRep(VecMonitor(SubprocVecEnv([make_bonus_env], "fork")), FAST_SETTINGS),
        lambda: VecControlledEffectBonus(make_vec_env(Walker, 2), LARGE_BONUS_SETTINGS),
        lambda: VecNormalize(VecControlledEffectBonus(DummyVecEnv([Walker]), LARGE_BONUS_SETTINGS)),
        lambda: VecMonitor(
            VecNormalize(VecControlledEffectBonus(DummyVecEnv([Walker]), LARGE_BONUS_SETTINGS))
        ),
        lambda: VecMonitor(
            VecCausalRep(
                VecControlledEffectBonus(DummyVecEnv([Walker]), LARGE_BONUS_SETTINGS), FAST_SETTINGS
            )
        ),
    ],
)
@pytest.mark.slow
def test_sb3_reports_the_task_return(make_env):
    model = PPO("MlpPolicy", make_env(), n_steps=128, n_epochs=1, seed=0).learn(128)
    assert model.rollout_buffer.rewards[-64:].std() > 0.01
    assert {episode["r"] for episode in model.ep_info_buffer} == {25}
    assert evaluate_policy(model, model.get_env(), 2, warn=False) == (25, 0)
    model.get_env().close()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("placement", ["outside", SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.slow
def test_vector_episode_statistics_exclude_the_bonus(pretrained_settings, mode, placement):
    if placement == "outside":
        envs = vector.ControlledEffectBonus(
            SyncVectorEnv([Walker] * 2, autoreset_mode=mode), pretrained_settings
        )
    else:
        envs = placement(
            [lambda: ControlledEffectBonus(Walker(), pretrained_settings)] * 2, autoreset_mode=mode
        )
    envs = wrappers.vector.TransformReward(envs, lambda rewards: 2 * rewards)
    envs = wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    reward_sum = sum(envs.step(np.array([0, 2]))[1].sum() for _ in range(60))
    assert list(envs.return_queue) == [50] * 4
    assert reward_sum > 1000
    envs.close()


def test_monitor_file_and_monitor_copy_record_the_task_return(pretrained_settings, tmp_path):
    make_env = partial(ControlledEffectBonus, Walker(), pretrained_settings)
    run_random_vec_steps(make_vec_env(make_env, monitor_dir=tmp_path), 50)
    lines = (tmp_path / "0.monitor.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines[2:]] == ["25.0", "25.0"]
    run_random_steps(original := Monitor(make_env()), 25)
    run_random_steps(clone := copy.deepcopy(original), 25)
    assert (original.get_episode_rewards(), clone.get_episode_rewards()) == ([25], [25, 25])


def test_non_invertible_reward_transform_is_rejected(pretrained_settings):
    class Shaped(gym.RewardWrapper):
        def reward(self, reward):
            return np.sqrt(reward)

    with pytest.raises(ValueError, match="inside the bonus"):
        run_random_steps(Monitor(Shaped(ControlledEffectBonus(Walker(), pretrained_settings))), 1)
    clipped = wrappers.ClipReward(
        ControlledEffectBonus(Walker(), pretrained_settings), max_reward=1e9
    )
    with pytest.raises(ValueError, match="inside the bonus"):
        run_random_steps(Monitor(MaxAndSkipEnv(clipped)), 1)
    env = VecNormalize(DummyVecEnv([make_bonus_env]))
    with pytest.raises(ValueError, match="add up normalised rewards"):
        evaluate_policy(PPO("MlpPolicy", env), env, warn=False)


def test_logged_task_return_equals_the_atari_score():
    gym.register_envs(ale_py)
    options = {"wrapper_kwargs": {"screen_size": 12, "frame_skip": 16}, "seed": 0}
    env = VecControlledEffectBonus(
        make_atari_env("SpaceInvadersNoFrameskip-v4", **options), FAST_SETTINGS
    )
    model = PPO("MlpPolicy", env, n_steps=256, n_epochs=1, seed=0)
    model.learn(256, callback := EffectCallback(), log_interval=None)
    scores = [episode["r"] for episode in model.ep_info_buffer]
    assert callback.logger.name_to_value["effectwrap/task_return"] == np.mean(scores) > 30


class InterventionInfoWrapper(gym.Wrapper):
    def step(self, action):
        *step, _ = self.env.step(action)
        return *step, {"intervention": True}


def test_env_info_key_named_intervention_does_not_disable_learning():
    run_random_steps(
        single := CausalRepWrapper(InterventionInfoWrapper(Walker()), FAST_SETTINGS), 10
    )
    run_random_steps(
        gymnasium := vector.CausalRepWrapper(
            SyncVectorEnv([lambda: InterventionInfoWrapper(Walker())]), FAST_SETTINGS
        ),
        10,
    )
    run_random_vec_steps(
        sb3 := VecCausalRep(
            DummyVecEnv([lambda: InterventionInfoWrapper(Walker())]), FAST_SETTINGS
        ),
        10,
    )
    assert [env.component.learner.transitions for env in (single, gymnasium, sb3)] == [10] * 3


@pytest.mark.parametrize("env_api", ["single", "vector", "VecEnv", "subprocess"])
def test_assigning_scale_takes_effect_on_the_next_step(pretrained_settings, env_api):
    def make_bonus():
        return ControlledEffectBonus(Walker(), pretrained_settings)

    env = {
        "single": lambda: CausalRepWrapper(make_bonus(), FAST_SETTINGS),
        "vector": lambda: vector.ControlledEffectBonus(
            SyncVectorEnv([Walker]), pretrained_settings
        ),
        "VecEnv": lambda: VecControlledEffectBonus(DummyVecEnv([Walker]), pretrained_settings),
        "subprocess": lambda: VecCausalRep(SubprocVecEnv([make_bonus], "fork"), FAST_SETTINGS),
    }[env_api]()
    run_steps = run_random_steps if env_api in ("single", "vector") else run_random_vec_steps
    bonuses = []
    for scale in (0, "1e-2", lambda steps: steps / 100):
        env.scale = scale
        bonuses.append(sum(float(np.sum(step[1])) - 0.5 for step in run_steps(env, 5)))
    assert bonuses[0] == 0 < bonuses[1] == pytest.approx(bonuses[2] / 200, rel=1e-3)
    assert env.scale == 2
    with pytest.raises(ValueError, match="scale must be"):
        env.scale = -1
    env.close()


def test_unknown_reward_wrapper_is_rejected_inside_normalize_reward(pretrained_settings):
    class Penalty(gym.RewardWrapper):
        def reward(self, reward):
            return reward - 1

    env = Monitor(
        wrappers.NormalizeReward(Penalty(ControlledEffectBonus(Walker(), pretrained_settings)))
    )
    with pytest.raises(ValueError, match="cannot tell"):
        run_random_steps(env, 5)
