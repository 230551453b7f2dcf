"""All env API adapters pass the same transitions to a learner, and return the same outputs."""

from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import (
    CausalRepWrapper,
    ControlledEffectBonus,
    InterventionCurriculum,
    Stage,
    Variable,
    load,
    save,
    vector,
)
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Counter, Walker, run_random_steps, run_random_vec_steps

STEPS = 14


def record_transitions(wrapper):
    """Return a dict that collects the learner's (before, action, after), by env identity."""
    recorded, observe = {}, wrapper.component._score_transitions

    def record_batch(batch):
        for before, action, after in zip(
            batch.before[0], batch.actions, batch.after[0], strict=True
        ):
            entry = before[-1].tolist(), int(action.argmax()), after[-1].tolist()
            recorded.setdefault(int(before[-1, 0]), []).append(entry)
        observe(batch)

    wrapper.component._score_transitions = record_batch
    return recorded


def select_actions(observations):
    return (observations[..., :3].sum(-1) % 4).astype(int)


def run_single_env(env):
    observation, _ = env.reset()
    for _ in range(STEPS):
        observation, _, terminated, truncated, _ = env.step(select_actions(observation))
        if terminated or truncated:
            observation, _ = env.reset()


def run_vector_env(envs, mode):
    observations, _ = envs.reset()
    for _ in range(2 * STEPS):
        observations, _, terminated, truncated, _ = envs.step(select_actions(observations))
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            observations, _ = envs.reset(options={"reset_mask": terminated | truncated})


@given(
    st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=3),
    st.booleans(),
)
@pytest.mark.slow
def test_all_adapters_give_the_same_transitions(lengths, intervene):
    def make_env(identity):
        stages = [Stage(Variable("dummy_value", (0, 1)), step=step) for step in (0, 2)]
        env = Counter(identity, lengths[identity])
        return InterventionCurriculum(env, stages) if intervene else env

    factories = [partial(make_env, identity) for identity in range(len(lengths))]
    expected = {}
    for factory in factories:
        env = ControlledEffectBonus(factory(), FAST_SETTINGS)
        recorded = record_transitions(env)
        run_single_env(env)
        expected |= recorded
    for before, _, after in (entry for entries in expected.values() for entry in entries):
        assert after == [*before[:2], before[2] + 1]
        assert not (intervene and before[2] == 2)

    streams = []
    for mode in AutoresetMode:
        envs = vector.ControlledEffectBonus(
            SyncVectorEnv(factories, autoreset_mode=mode), FAST_SETTINGS
        )
        streams.append(record_transitions(envs))
        run_vector_env(envs, mode)
    venv = VecControlledEffectBonus(DummyVecEnv(factories), FAST_SETTINGS)
    streams.append(record_transitions(venv))
    observations = venv.reset()
    for _ in range(STEPS):
        observations = venv.step(select_actions(observations))[0]
    for stream in streams:
        assert {env: stream[env][: len(expected[env])] for env in stream} == expected


@pytest.fixture(scope="module")
def frozen_settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("walker") / "state.safetensors"
    env = CausalRepWrapper(ControlledEffectBonus(Walker(), width=32), FAST_SETTINGS | {"width": 32})
    run_random_steps(env, 1000)
    save(env, path)
    return {"width": 32, "checkpoint": path, "frozen": True}


@pytest.mark.slow
def test_all_adapters_give_the_same_bonus_and_final_representation(frozen_settings):
    walker, actions = partial(Walker, length=4), [0, 2, 2, 1]
    env = CausalRepWrapper(ControlledEffectBonus(walker(), frozen_settings), frozen_settings)
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    rewards, final = [step[1] for step in steps], steps[-1][0]
    assert min(step[4]["intrinsic_reward"] for step in steps) > 0
    assert np.abs(final[4:]).max() > 0

    venv = VecCausalRep(
        VecControlledEffectBonus(DummyVecEnv([walker] * 2), frozen_settings), frozen_settings
    )
    venv.seed(0)
    venv.reset()
    steps = [venv.step(np.array([action, 3])) for action in actions]
    observations, _, _, infos = steps[-1]
    np.testing.assert_allclose([step[1][0] for step in steps], rewards, rtol=1e-6)
    np.testing.assert_allclose(infos[0]["terminal_observation"], final, atol=1e-5)
    assert infos[0]["TimeLimit.truncated"]
    assert not observations[:, 4:].any()

    for mode in AutoresetMode:
        envs = SyncVectorEnv([walker] * 2, autoreset_mode=mode)
        envs = vector.CausalRepWrapper(
            vector.ControlledEffectBonus(envs, frozen_settings), frozen_settings
        )
        envs.reset(seed=0)
        steps = [envs.step(np.array([action, 3])) for action in actions]
        observations, *_, infos = steps[-1]
        np.testing.assert_allclose([step[1][0] for step in steps], rewards, rtol=1e-6)
        np.testing.assert_allclose(infos.get("final_obs", observations)[0], final, atol=1e-5)
        assert observations in envs.observation_space
        assert infos["_intrinsic_reward"].all()
        if mode == AutoresetMode.NEXT_STEP:
            observations, reset_rewards, *_ = envs.step(np.array([0, 0]))
            assert not reset_rewards.any()
            assert not observations[:, 4:].any()


def test_partial_reset_clears_only_the_masked_envs(frozen_settings):
    envs = SyncVectorEnv([Walker] * 2, autoreset_mode=AutoresetMode.DISABLED)
    envs = vector.CausalRepWrapper(
        vector.ControlledEffectBonus(envs, frozen_settings), frozen_settings
    )
    envs.reset(seed=0)
    for action in (0, 1, 0):
        envs.step(np.array([action] * 2))
    before = envs.step(np.array([1, 1]))[0]
    observations, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    assert not observations[0, 4:].any()
    np.testing.assert_array_equal(observations[1], before[1])
    bonuses = envs.step(np.array([0, 0]))[4]["intrinsic_reward"]
    assert bonuses[0] > 0 == bonuses[1]


def test_the_number_of_envs_does_not_change_the_schedule():
    updates = []
    for count in (1, 3, 12):
        venv = VecControlledEffectBonus(
            DummyVecEnv([Walker] * count), FAST_SETTINGS, warmup_updates=9
        )
        run_random_vec_steps(venv, 120 // count)
        updates.append(venv.component.learner.updates)
    assert updates == [15] * 3


def test_a_missing_terminal_observation_is_skipped():
    class NoTerminalObservationVecEnv(DummyVecEnv):
        def step_wait(self):
            result = super().step_wait()
            for info in result[3]:
                info.pop("terminal_observation", None)
            return result

    venv = VecCausalRep(NoTerminalObservationVecEnv([Counter]), FAST_SETTINGS)
    recorded = record_transitions(venv)
    run_random_vec_steps(venv, 6)
    assert [after[1:] for _, _, after in recorded[0]] == [[0, 1], [0, 2], [1, 1], [1, 2]]


def test_reset_infos_pass_through():
    def make_env():
        return InterventionCurriculum(Counter(), variables=[Variable("dummy_value", (2, 2))])

    venv = VecCausalRep(VecControlledEffectBonus(DummyVecEnv([make_env])))
    venv.reset()
    assert venv.reset_infos == [{"intervention": {"dummy_value": 2}}]


def test_async_vector_env_checkpoint_loads_into_a_single_env(tmp_path):
    def make_env():
        return InterventionCurriculum(gym.make("CartPole-v1"))

    envs = vector.CausalRepWrapper(AsyncVectorEnv([make_env] * 2), FAST_SETTINGS)
    envs.reset(seed=0)
    for _ in range(10):
        observations, *_ = envs.step(np.array([0, 1]))
    save(envs, tmp_path / "state")
    envs.close()
    single = CausalRepWrapper(make_env(), FAST_SETTINGS)
    load(single, tmp_path / "state")
    assert observations in envs.observation_space
    assert single.component.learner.updates == envs.component.learner.updates > 0


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_atari_vector_env_is_supported(mode):
    def make_envs(mode):
        return ale_py.AtariVectorEnv(
            "pong", 2, autoreset_mode=mode, max_num_frames_per_episode=40, noop_max=1
        )

    base = make_envs(mode)
    # Instances share their metadata dict, so the second one overwrites the first's autoreset mode.
    make_envs(({AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP} - {mode}).pop())
    bonus = vector.ControlledEffectBonus(base, FAST_SETTINGS)
    envs = vector.CausalRepWrapper(bonus, FAST_SETTINGS)
    envs.reset(seed=0)
    ended = np.zeros(2, bool)
    resets = 0
    for _ in range(30):
        resets += ended.sum()
        observations, rewards, terminated, truncated, infos = envs.step(np.array([2, 3]))
        ended = terminated | truncated
        assert observations in envs.observation_space
        assert rewards.dtype == np.float64
        if mode == AutoresetMode.SAME_STEP:
            for env in np.flatnonzero(ended):
                assert infos["final_obs"][env] in envs.single_observation_space
    assert resets > 0
    assert bonus.component.layout.describe() == "3 x image (84, 84, 1)"
    expected = 60 - (resets if mode == AutoresetMode.NEXT_STEP else 0)
    assert bonus.component.learner.transitions == expected


@pytest.mark.parametrize("is_vector", [False, True])
def test_inner_layer_may_modify_its_action_in_place(is_vector):
    def erase_action(action):
        original, action[:] = action.copy(), 0
        return original

    def collect_observations(transform):
        env = gym.wrappers.TransformAction(Walker(continuous=True), transform, None)
        wrap = vector.CausalRepWrapper if is_vector else CausalRepWrapper
        env = wrap(SyncVectorEnv([lambda: env]) if is_vector else env, FAST_SETTINGS)
        env.reset(seed=0), env.action_space.seed(0)
        return [env.step(env.action_space.sample())[0] for _ in range(24)]

    np.testing.assert_array_equal(collect_observations(erase_action), collect_observations(np.copy))
