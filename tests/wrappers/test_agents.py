"""SB3 agents train on the wrappers."""

import itertools
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from sb3_contrib import ARS, QRDQN, TQC, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common import env_checker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from effectwrap import CausalRepWrapper, ControlledEffectBonus, InterventionCurriculum, freeze, make
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import (
    FAST_SETTINGS,
    Walker,
    get_weights,
    make_learner_stack,
    run_random_steps,
    run_random_vec_steps,
)

ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 32, "batch_size": 16, "buffer_size": 500, "train_freq": 8}
AGENTS = {
    PPO: (False, ON_POLICY),
    A2C: (False, {}),
    SAC: (True, OFF_POLICY),
    TD3: (True, OFF_POLICY),
    DQN: (False, OFF_POLICY),
    RecurrentPPO: (False, ON_POLICY),
    MaskablePPO: (False, ON_POLICY),
    TQC: (True, OFF_POLICY),
    QRDQN: (False, OFF_POLICY),
}


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.slow
def test_every_agent_trains_both_networks_and_reports_the_task_return(agent, num_envs):
    continuous, options = AGENTS[agent]
    bonus_settings = FAST_SETTINGS | {"learning_rate": 0.02, "train_every": 4, "scale": 1.0}
    if num_envs == 1:
        bonus = ControlledEffectBonus(Walker(continuous), bonus_settings)
        env = CausalRepWrapper(bonus, FAST_SETTINGS)
    else:
        bonus = VecControlledEffectBonus(
            DummyVecEnv([partial(Walker, continuous)] * 3), bonus_settings
        )
        env = VecCausalRep(bonus, FAST_SETTINGS)
    before = get_weights(bonus), get_weights(env)
    policy = "MlpLstmPolicy" if agent is RecurrentPPO else "MlpPolicy"
    model = agent(policy, env, seed=0, **options).learn(150)
    assert (get_weights(bonus) != before[0]).any()
    assert (get_weights(env) != before[1]).any()
    assert {episode["r"] for episode in model.ep_info_buffer} == {25}
    rewards = (getattr(model, "replay_buffer", None) or model.rollout_buffer).rewards
    assert np.isfinite(rewards).all()
    assert rewards.max() > 1


def test_default_wrappers_train_on_montezumas_revenge():
    env = CausalRepWrapper(ControlledEffectBonus(make("MZR")))
    before = get_weights(env), get_weights(env.env)
    PPO("MultiInputPolicy", env, n_steps=64, n_epochs=1).learn(128)
    assert (get_weights(env) != before[0]).any()
    assert (get_weights(env.env) != before[1]).any()
    observation, _ = env.reset()
    explanation = env.get_wrapper_attr("explain")(observation, 3, env.step(3)[0])
    assert explanation.mask.shape == (84, 84)
    assert env.component.learner.replay.nbytes + env.env.component.learner.replay.nbytes < 2**29


def test_learner_updates_when_the_agent_steps_under_no_grad():
    env = CausalRepWrapper(Walker(continuous=True), FAST_SETTINGS)
    ARS("LinearPolicy", env, n_delta=2, seed=0).learn(100)
    assert env.component.learner.updates > 0


@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_inference_mode_and_autocast_do_not_change_outputs(mode):
    expected = run_random_steps(make_learner_stack(), 50)[-1][0]
    with mode():
        np.testing.assert_array_equal(run_random_steps(make_learner_stack(), 50)[-1][0], expected)


def test_global_state_is_unchanged():
    def get_global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return (
            torch.get_rng_state().tolist(),
            (numpy_state[1].tolist(), numpy_state[2]),
            random.getstate(),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
        )

    before = get_global_state()
    run_random_steps(make_learner_stack(InterventionCurriculum(make("Pendulum-v1")), seed=None), 50)
    assert get_global_state() == before


@pytest.mark.parametrize(
    ("agent", "name", "wrap"),
    [
        (PPO, "CartPole-v1", ControlledEffectBonus),
        (SAC, "Pendulum-v1", ControlledEffectBonus),
        (DQN, "CartPole-v1", VecControlledEffectBonus),
    ],
)
@pytest.mark.slow
def test_scale_zero_equals_the_unwrapped_run(agent, name, wrap):
    def train_policy(wrap_env):
        env = make(name) if wrap is ControlledEffectBonus else make_vec_env(name, 2)
        model = agent("MlpPolicy", wrap_env(env), seed=3, **AGENTS[agent][1]).learn(250)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    baseline = train_policy(lambda env: env)
    bonus_settings = FAST_SETTINGS | {"learning_rate": 0.02, "train_every": 4}
    assert torch.equal(train_policy(partial(wrap, settings=bonus_settings, scale=0)), baseline)
    assert not torch.equal(train_policy(partial(wrap, settings=bonus_settings, scale=1)), baseline)


def test_equal_seeds_reproduce_outputs_and_seed_none_does_not():
    def compute_outputs(seed):
        return run_random_steps(make_learner_stack(seed=seed), 40)[-1][0].tolist()

    assert compute_outputs(5) == compute_outputs(5) != compute_outputs(6)
    assert compute_outputs(None) != compute_outputs(None)


WRAPPERS = [
    partial(ControlledEffectBonus, settings=FAST_SETTINGS, learning_rate=0.02),
    partial(CausalRepWrapper, settings=FAST_SETTINGS),
    InterventionCurriculum,
]


def make_stack(order):
    env = make("CartPole-v1")
    for wrap in order:
        env = wrap(env)
    return env


@pytest.mark.parametrize("order", list(itertools.permutations(WRAPPERS)))
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_every_order_gives_the_same_result_and_passes_both_checkers(order):
    env, reference = make_stack(order), run_random_steps(make_stack(WRAPPERS), 200)
    assert any(step[4]["intrinsic_reward"] > 0 for step in reference)
    for step, expected in zip(run_random_steps(env, 200), reference, strict=True):
        np.testing.assert_array_equal(step[0], expected[0])
        assert step[1:4] == expected[1:4]
    PPO("MlpPolicy", env, **ON_POLICY).learn(32)
    freeze(env)
    check_env(env, skip_render_check=True)
    env_checker.check_env(env)


@pytest.mark.parametrize("name", ["KeyDoor", "MZR", "ALE/Pong-v5"])
def test_specs_round_trip_through_json(name):
    env = make_learner_stack(make(name), seed=4)
    rebuilt = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert str(rebuilt) == str(env)
    assert rebuilt.component.settings == env.component.settings
    assert rebuilt.env.component.settings == env.env.component.settings


def test_subprocess_envs_give_the_same_result():
    def make_env():
        return InterventionCurriculum(gym.wrappers.FrameStackObservation(make("CartPole-v1"), 2))

    outputs = []
    for cls in (DummyVecEnv, partial(SubprocVecEnv, start_method="fork")):
        venv = VecCausalRep(
            VecControlledEffectBonus(cls([make_env] * 2), FAST_SETTINGS), FAST_SETTINGS
        )
        outputs.append(run_random_vec_steps(venv, 40)[-1])
        PPO("MultiInputPolicy", venv, **ON_POLICY).learn(64)
        venv.close()
    np.testing.assert_equal(outputs[0][0], outputs[1][0])
    # DummyVecEnv returns float32 rewards, and SubprocVecEnv float64.
    np.testing.assert_equal(outputs[0][1], outputs[1][1].astype(np.float32))


def test_off_policy_buffer_stores_the_unnormalized_bonus():
    bonus = VecControlledEffectBonus(DummyVecEnv([Walker]), width=16, learning_rate=0.02, scale=1)
    model = DQN("MlpPolicy", VecNormalize(VecCausalRep(bonus, FAST_SETTINGS)), seed=0, **OFF_POLICY)
    assert model.learn(300).replay_buffer.rewards.max() > 1
