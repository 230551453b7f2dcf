"""SuperSuit's and EnvPool's vector envs, and raw MiniGrid."""

import envpool
import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FilterObservation
from gymnasium.wrappers.vector import DictInfoToList
from pettingzoo import ParallelEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor
from supersuit import concat_vec_envs_v1, pettingzoo_env_to_vec_env_v1

from effectwrap import ControlledEffectBonus, InterventionCurriculum, Stage, Variable, vector
from effectwrap.sb3 import EffectCallback, VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, make_learner_stack, run_random_steps

pytestmark = pytest.mark.filterwarnings("ignore:The `render_mode`", "ignore:The environment is al")
PPO_OPTIONS = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}


class ParallelWalkerEnv(ParallelEnv):
    metadata = {"name": "walkers"}  # noqa: RUF012
    possible_agents = ["a", "b"]  # noqa: RUF012
    render_mode = None

    def __init__(self):
        self.envs = {agent: Walker(length=5) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._group_by_agent([env.reset(seed=seed) for env in self.envs.values()])

    def step(self, actions):
        return self._group_by_agent(
            [self.envs[agent].step(actions[agent]) for agent in self.agents]
        )

    def _group_by_agent(self, results):
        return tuple(
            dict(zip(self.agents, values, strict=True)) for values in zip(*results, strict=True)
        )


def make_supersuit_env(base_class, cpus=0):
    agents = pettingzoo_env_to_vec_env_v1(ParallelWalkerEnv())
    return concat_vec_envs_v1(agents, 2, cpus, base_class)


class EnvPoolVecEnv(VecEnvWrapper):
    """A minimal VecEnv adapter for EnvPool."""

    def reset(self):
        return self.venv.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.venv.step(self.actions)
        infos = [{} for _ in rewards]
        for env in np.flatnonzero(terminated | truncated):
            infos[env]["terminal_observation"] = observations[env].copy()
            observations[env] = self.venv.reset(np.array([env]))[0]
        return observations, rewards, terminated | truncated, infos


def make_envpool(name="Pendulum-v1", **options):
    return envpool.make_gymnasium(name, num_envs=4, num_threads=1, seed=0, **options)


def make_vector_learner_stack(envs):
    return vector.CausalRepWrapper(vector.ControlledEffectBonus(envs, FAST_SETTINGS), FAST_SETTINGS)


@pytest.mark.parametrize("monitored", [False, True])
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: make_supersuit_env("stable_baselines3"),
        lambda: EnvPoolVecEnv(make_envpool("CartPole-v1", max_episode_steps=5)),
    ],
)
def test_ppo_trains_on_supersuit_and_envpool(make_env, monitored):
    env = VecCausalRep(VecControlledEffectBonus(make_env(), FAST_SETTINGS, scale=9), FAST_SETTINGS)
    model = PPO("MlpPolicy", VecMonitor(env) if monitored else env, **PPO_OPTIONS)
    model.learn(128, EffectCallback())
    assert {episode["r"] for episode in model.ep_info_buffer} == {5}
    assert env.component.learner.transitions == env.venv.component.learner.transitions == 128


@pytest.mark.parametrize("cpus", [0, 2])
@pytest.mark.slow
def test_supersuit_vector_env_uses_same_step_autoreset(cpus):
    envs = make_vector_learner_stack(make_supersuit_env("gymnasium", cpus))
    envs.reset(seed=0)
    for _ in range(10):
        observations, *_, infos = envs.step(np.zeros(4, int))
    assert envs.component.learner.transitions == 40
    assert not observations[:, 4:].any()
    assert infos[0]["terminal_observation"][0] == 5 and infos[0]["terminal_observation"][4:].any()
    assert infos[0]["extrinsic_reward"] == 1
    envs.close()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_list_infos_give_the_same_result_as_dict_infos(mode):
    def collect_steps(convert):
        stage = Stage(Variable("speed", (1, 2)), step=2)
        factories = [lambda: InterventionCurriculum(Walker(length=3), stage)] * 2
        envs = make_vector_learner_stack(convert(SyncVectorEnv(factories, autoreset_mode=mode)))
        envs.reset(seed=0)
        steps = [envs.step(np.array([0, 2]))[:2] for _ in range(12)]
        return steps, envs.component.learner.transitions

    np.testing.assert_equal(
        collect_steps(DictInfoToList), expected := collect_steps(lambda envs: envs)
    )
    assert expected[1] == (12 if mode == AutoresetMode.NEXT_STEP else 16)


def test_envpool_uses_next_step_autoreset():
    envs = make_vector_learner_stack(make_envpool(max_episode_steps=5))
    envs.reset()
    for _ in range(12):
        observations = envs.step(np.ones((4, 1), np.float32))[0]
    assert observations in envs.observation_space
    assert envs.component.learner.transitions == 40
    envs.step(np.ones((4, 1), np.float32))
    observations, _ = envs.reset(options={"reset_mask": np.array([False, True, False, False])})
    assert observations.shape == (1, 19) and not observations[:, 3:].any()
    with pytest.raises(TypeError, match=r"effectwrap\.vector\.ControlledEffectBonus"):
        ControlledEffectBonus(make_envpool())
    with pytest.raises(ValueError, match="batch_size"):
        make_vector_learner_stack(make_envpool(batch_size=2))


@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("Pong-v5", {}, "3 x image (84, 84, 1)"),
        ("Pong-v5", {"stack_num": 2, "gray_scale": False}, "2 x image (84, 84, 3)"),
        ("Pong-v5", {"stack_num": 1}, "1 x image (84, 84, 1)"),
        ("Hopper-v4", {"frame_stack": 3}, "3 x vector (11,)"),
    ],
)
@pytest.mark.slow
def test_envpool_frame_stack_is_detected(name, options, layout):
    for env in (
        vector.ControlledEffectBonus(make_envpool(name, **options), FAST_SETTINGS),
        VecControlledEffectBonus(EnvPoolVecEnv(make_envpool(name, **options)), FAST_SETTINGS),
    ):
        assert env.component.layout.describe() == layout


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_minigrid_mission_text_passes_through(mode):
    def make_minigrid():
        return gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=6)

    env = make_learner_stack(make_minigrid())
    *_, before, after = [step[0] for step in run_random_steps(env, 20)]
    assert after["mission"].startswith("use the key") and after in env.observation_space
    mask = env.get_wrapper_attr("explain")(before, 0, after).mask
    assert (mask["mission"], mask["image"].shape) == (None, (7, 7, 3))
    PPO(
        "MultiInputPolicy", FilterObservation(env, ["direction", "causal_rep"]), **PPO_OPTIONS
    ).learn(32)
    envs = make_vector_learner_stack(SyncVectorEnv([make_minigrid] * 2, autoreset_mode=mode))
    envs.reset(seed=0)
    for _ in range(14):
        observations = envs.step(np.array([0, 2]))[0]
    assert observations["mission"] == (after["mission"],) * 2
    assert envs.component.learner.updates > 0
