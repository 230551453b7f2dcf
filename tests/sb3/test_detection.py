"""Each assumption about SB3's, Gymnasium's and torch's internals, against the real packages."""

import gymnasium as gym
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from effectwrap import InterventionCurriculum
from effectwrap.sb3.mode.loops import Loop, find_loop
from effectwrap.wrappers.stack.frames import find_root
from effectwrap.wrappers.stack.tracker import has_components
from tests.toys import Walker


class Spy(Walker):
    def __init__(self):
        super().__init__(length=3)
        self.loops = []

    def reset(self, **keywords):
        self.root, self.is_in_worker = find_root(self)
        self.loops.append(find_loop(self.root)._replace(env=None))
        return super().reset(**keywords)

    def step(self, action):
        self.loops.append(find_loop(self.root)._replace(env=None))
        return super().step(action)


@pytest.mark.parametrize("algorithm", [A2C, DQN, MaskablePPO, RecurrentPPO])
def test_training_is_detected_at_every_reset_and_step(algorithm):
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    options = {"n_steps": 4, "batch_size": 4} if "PPO" in algorithm.__name__ else {}
    model = algorithm(policy, spy := Spy(), **options).learn(4)
    assert set(spy.loops) == {Loop("train", model)}


def test_ars_is_detected_as_learning_from_returns():
    model = ARS("LinearPolicy", spy := Spy(), n_delta=1).learn(1)
    assert set(spy.loops[1:]) == {Loop("train", model, learns_from_returns=True)}


@pytest.mark.parametrize("evaluate", [evaluate_policy, evaluate_masked])
@pytest.mark.parametrize("monitored", [False, True])
def test_evaluation_is_detected(evaluate, monitored):
    model, spy = MaskablePPO("MlpPolicy", Walker()), Spy()
    evaluate(model, Monitor(spy) if monitored else spy, 1, warn=False)
    assert set(spy.loops) == {Loop("eval", model, sums_rewards=not monitored)}


def test_code_in_a_callback_belongs_to_no_loop():
    class ResettingCallback(BaseCallback):
        def _on_step(self):
            return bool(spy.reset())

        _on_rollout_start = _on_rollout_end = _on_training_start = _on_training_end = _on_step

    spy = Spy()
    A2C("MlpPolicy", Walker()).learn(5, ResettingCallback())
    assert spy.loops == [Loop()] * 9


def test_root_is_found_at_explicit_and_automatic_resets():
    venv = VecNormalize(VecMonitor(DummyVecEnv([lambda: gym.Wrapper(Spy())])))
    spy = venv.unwrapped.envs[0].unwrapped
    venv.reset()
    assert spy.root is venv
    spy.reset()
    assert spy.root is spy
    for _ in range(3):
        venv.step([0])
    assert spy.root is venv
    envs = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([lambda: spy]))
    envs.reset()
    assert (spy.root, spy.is_in_worker) == (envs, False)


@pytest.mark.parametrize("method", ["fork", "spawn", "async"])
@pytest.mark.slow
def test_vector_env_with_workers_is_tracked_from_construction(method):
    def make_env():
        return InterventionCurriculum(gym.make("Pendulum-v1", render_mode="rgb_array"))

    envs = AsyncVectorEnv([make_env]) if method == "async" else SubprocVecEnv([make_env], method)
    assert has_components(envs)
    assert envs.render_mode == "rgb_array"
    envs.close()


def test_worker_processes_are_detected():
    for envs in (AsyncVectorEnv([Spy]), SubprocVecEnv([Spy], "fork")):
        envs.reset()
        assert list(envs.get_attr("is_in_worker")) == [True]
        envs.close()


@pytest.mark.parametrize("algorithm", [ARS, DQN, PPO])
def test_only_a_model_built_on_our_wrappers_gets_a_state(algorithm):
    assert "effectwrap_state" not in vars(algorithm("MlpPolicy", "CartPole-v1"))
    model = algorithm("MlpPolicy", InterventionCurriculum(gym.make("CartPole-v1")))
    assert model.effectwrap_state.state is model.policy.effectwrap_state
