"""The bonus's recorded info, explanations and coverage, and the blame="none" ablation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import (
    CheckpointError,
    ControlledEffectBonus,
    freeze,
    load,
    make,
    save,
    vector,
)
from effectwrap.sb3 import VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Noise, Walker, get_weights, run_random_steps

FAST_LEARNING = FAST_SETTINGS | {
    "width": 32,
    "batch_size": 32,
    "learning_rate": 0.01,
    "train_every": 4,
}
IMAGE = spaces.Box(0, 255, (3, 30, 24), np.uint8)


def test_blame_none_marks_every_change_and_trains_no_network():
    env = ControlledEffectBonus(make("KeyDoor"), FAST_SETTINGS, blame="None", record=True)
    initial_weights, (observation, _) = get_weights(env), env.reset(seed=0)
    for step in range(100):
        next_observation, reward, *_, info = env.step(step % 5)
        np.testing.assert_array_equal(info["blame"], next_observation != observation)
        assert step or reward > 0
        observation = next_observation
    np.testing.assert_array_equal(get_weights(env), initial_weights)
    with pytest.raises(RuntimeError, match="no network"):
        env.explain(observation, 0, observation)
    freeze(env)
    assert any(step[1] for step in run_random_steps(env, 20))


def test_blame_none_novelty_is_invariant_to_observation_scale():
    def compute_mean_novelty(factor):
        scaled = gym.wrappers.TransformObservation(Walker(), lambda o: o * factor, None)
        steps = run_random_steps(
            ControlledEffectBonus(scaled, FAST_SETTINGS, blame="none", record=True), 300
        )
        return np.mean([info["novelty"] for *_, info in steps[200:]])

    assert compute_mean_novelty(2**-12) == pytest.approx(compute_mean_novelty(2**12), rel=0.1)


def test_checkpoint_requires_the_same_blame_setting(tmp_path):
    run_random_steps(env := ControlledEffectBonus(Walker(), FAST_SETTINGS, blame="none"), 20)
    save(env, tmp_path / "state")
    load(other := ControlledEffectBonus(Walker(), FAST_SETTINGS, blame="none"), tmp_path / "state")
    assert other.component.get_metrics()["coverage"] == env.component.get_metrics()["coverage"] > 19
    with pytest.raises(CheckpointError, match="blame='none'"):
        load(ControlledEffectBonus(Walker(), FAST_SETTINGS), tmp_path / "state")


@pytest.mark.slow
def test_recorded_info_matches_the_bonus_and_does_not_change_rewards():
    unrecorded, recorded = (
        run_random_steps(ControlledEffectBonus(Walker(), FAST_LEARNING, record=r), 1500)
        for r in (False, True)
    )
    assert [step[1] for step in unrecorded] == [step[1] for step in recorded]
    assert not unrecorded[0][4].keys() & {"novelty", "blame"}
    infos = [info for *_, info in recorded]
    assert all((info["novelty"] > 0) == (info["intrinsic_reward"] > 0) for info in infos)
    assert all(info["blame"].any() for info in infos if info["novelty"])
    blame_rates = np.mean([info["blame"] for info in infos[-300:]], 0)
    assert blame_rates[:2].sum() > 0.9 and blame_rates[2:].max() < 0.1


def test_every_env_api_records_the_same_info():
    space = spaces.Dict(image=IMAGE, other=spaces.Discrete(9))
    make_env, settings = (
        lambda: Noise(space, length=2),
        FAST_SETTINGS | {"blame": "none", "record": True},
    )
    single = ControlledEffectBonus(make_env(), settings)
    sync_envs = SyncVectorEnv([make_env], autoreset_mode=AutoresetMode.NEXT_STEP)
    gymnasium = vector.ControlledEffectBonus(sync_envs, settings)
    sb3 = VecControlledEffectBonus(DummyVecEnv([make_env]), settings)
    single.reset(seed=0)
    gymnasium.reset(seed=0)
    sb3.seed(0)
    sb3.reset()
    for _ in range(2):
        info, infos = single.step(0)[4], gymnasium.step(np.zeros(1, int))[4]
        assert info["blame"]["image"].shape == IMAGE.shape
        np.testing.assert_equal(sb3.step(np.zeros(1, int))[3][0]["blame"], info["blame"])
        np.testing.assert_equal({k: v[0] for k, v in infos["blame"].items()}, info["blame"])
        assert infos["novelty"][0] == info["novelty"] > 0
    assert not gymnasium.step(np.zeros(1, int))[4]["blame"]["image"].any()


def test_evaluation_records_novelty_but_adds_no_bonus():
    env, infos = ControlledEffectBonus(Walker(), FAST_SETTINGS, blame="none", record=True), []
    model = PPO("MlpPolicy", env, n_steps=64).learn(64)
    evaluate_policy(
        model, model.get_env(), 1, callback=lambda local, _: infos.append(local["info"])
    )
    assert all(info["novelty"] > 0 == info["intrinsic_reward"] for info in infos)


@pytest.mark.parametrize("space", [None, IMAGE, spaces.Dict(a=IMAGE, b=spaces.Discrete(4))])
def test_batch_explanation_matches_single_explanations(space):
    env = ControlledEffectBonus(Noise(space, length=99), FAST_LEARNING)
    frames, actions = (
        [step[0] for step in run_random_steps(env, 31)],
        [index % 3 for index in range(30)],
    )
    singles = [env.explain(*step) for step in zip(frames, actions, frames[1:], strict=False)]

    def stack_observations(items):
        if isinstance(items[0], dict):
            return {key: np.array([item[key] for item in items]) for key in items[0]}
        return np.array(items)

    for convert in (list, stack_observations):
        batched = env.explain(convert(frames[:-1]), actions, convert(frames[1:]))
        for field in ("controlled", "normal"):
            expected = stack_observations([getattr(single, field) for single in singles])
            actual = getattr(batched, field)
            for key in expected if isinstance(expected, dict) else [...]:
                np.testing.assert_allclose(actual[key], expected[key], atol=1e-3)
    with pytest.raises(ValueError, match="expected equal lengths"):
        env.explain(frames, actions, frames)


class Corridor(gym.Env):
    observation_space, action_space = spaces.Box(0, 1, (1, 12, 1), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return self._get_observation(), {}

    def step(self, action):
        self.position = min(max(self.position + 2 * action - 1, 0), 7)
        return self._get_observation(), 0.0, False, False, {}

    def _get_observation(self):
        return (np.arange(12) == self.position).astype(np.uint8).reshape(1, 12, 1)


def test_coverage_counts_and_renders_distinct_states():
    env = ControlledEffectBonus(Corridor(), FAST_SETTINGS, blame="none", channels="last")
    run_random_steps(env, 500)
    assert env.component.get_metrics()["coverage"] == pytest.approx(8, abs=0.01)
    cells = env.component.render_images()["coverage"][0, ::128]
    assert (cells[:, 1] > 2 * cells[:, 0].astype(int)).tolist() == [True] * 8 + [False] * 4
