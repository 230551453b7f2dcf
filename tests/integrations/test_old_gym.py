import gym as old_gym
import numpy as np
import pytest
from shimmy import GymV21CompatibilityV0, GymV26CompatibilityV0
from stable_baselines3 import PPO

from effectwrap import ControlledEffectBonus, InterventionCurriculum, Variable
from tests.toys import make_learner_stack


class GymV26Env(old_gym.Env):
    observation_space = old_gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = old_gym.spaces.Discrete(2)

    def __init__(self):
        self.speed = 1.0

    def reset(self, *, seed=None, options=None):
        self.x, self.t = np.zeros(1, np.float32), 0
        return self.x.copy(), {}

    def step(self, action):
        self.x, self.t = self.x + np.float32(self.speed * action), self.t + 1
        return self.x.copy(), 0.0, self.t == 9, False, {}


class GymV21Env(GymV26Env):
    def seed(self, seed=None):
        pass

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info


@pytest.mark.parametrize(
    ("adapter", "cls"), [(GymV26CompatibilityV0, GymV26Env), (GymV21CompatibilityV0, GymV21Env)]
)
def test_wrappers_and_interventions_work_through_shimmy(adapter, cls):
    adapted = adapter(env=old_gym.Wrapper(cls()) if cls is GymV26Env else cls())
    env = make_learner_stack(InterventionCurriculum(adapted, variables=[Variable("speed", (2, 3))]))
    speed = env.reset(seed=0)[1]["intervention"]["speed"]
    assert env.step(1)[0][0] == pytest.approx(speed)
    PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1).learn(32)
    assert env.component.learner.updates > 0 and env.env.component.learner.updates > 0


def test_unadapted_gym_env_error_names_shimmy():
    with pytest.raises(TypeError, match="shimmy"):
        ControlledEffectBonus(GymV26Env())
