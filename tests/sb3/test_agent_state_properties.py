"""No sequence of operations makes an agent act on another agent's representation."""

import io
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import CausalRepWrapper, freeze, load, save, unfreeze, vector
from effectwrap.sb3 import RepresentationError, VecCausalRep
from tests.toys import FAST_SETTINGS, Walker, run_random_steps, run_random_vec_steps

FREQUENT_UPDATE_SETTINGS = FAST_SETTINGS | {
    "width": 4,
    "size": 2,
    "train_every": 4,
    "context": 2,
    "horizon": 1,
}
POLICY_OPTIONS = {"policy_kwargs": {"net_arch": [4]}}
ALGORITHMS = {
    PPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
    A2C: {"n_steps": 8},
    DQN: {"learning_starts": 4, "buffer_size": 50, "batch_size": 4},
}


def make_walker():
    return Monitor(Walker(length=5))


def get_weight_bytes(env):
    """Return the EMA weights, which identify a representation independently of `identity`."""
    ema_network = env.component.learner.ema
    return b"".join(weight.numpy().tobytes() for weight in ema_network.parameters())


class AgentStateMachine:
    """Two agents and three envs, one of each form, and the weights on which each agent trained."""

    def __init__(self, algorithms, output_directory):
        self.envs = [
            CausalRepWrapper(make_walker(), FREQUENT_UPDATE_SETTINGS, seed=0),
            VecCausalRep(DummyVecEnv([make_walker]), FREQUENT_UPDATE_SETTINGS, seed=1),
            vector.CausalRepWrapper(SyncVectorEnv([Walker]), FREQUENT_UPDATE_SETTINGS, seed=2),
        ]
        self.agents = [
            algorithm("MlpPolicy", env, seed=0, **POLICY_OPTIONS, **ALGORITHMS[algorithm])
            for algorithm, env in zip(algorithms, self.envs, strict=False)
        ]
        self.expected_weights, self.frozen, self.output_directory = (
            [None, None],
            [False] * 3,
            output_directory,
        )
        self.train_agent(0, 0), self.train_agent(1, 1)
        self.save_agent_and_env(0, 0)

    def train_agent(self, agent_index, env_index):
        env_index, machine = env_index % 2, self

        class CheckInitialWeights(BaseCallback):
            def _on_training_start(self):
                assert machine.expected_weights[agent_index] in (
                    None,
                    get_weight_bytes(machine.envs[env_index]),
                )

            def _on_step(self):
                return True

        self.agents[agent_index].set_env(self.envs[env_index])
        self.agents[agent_index].learn(16, CheckInitialWeights())
        assert not self.frozen[env_index] or self.expected_weights[agent_index] == get_weight_bytes(
            self.envs[env_index]
        )
        self.expected_weights[agent_index] = get_weight_bytes(self.envs[env_index])

    def evaluate_agent(self, agent_index, env_index, policy_only=False):
        def assert_weights(*_):
            assert get_weight_bytes(self.envs[env_index % 2]) == self.expected_weights[agent_index]

        model = self.agents[agent_index]
        evaluate_policy(
            model.policy if policy_only else model,
            self.envs[env_index % 2],
            2,
            callback=assert_weights,
        )

    def evaluate_policy(self, agent_index, env_index):
        self.evaluate_agent(agent_index, env_index, policy_only=True)

    def run_predict_loop(self, agent_index, env_index):
        env = self.envs[env_index]
        observation = env.reset() if isinstance(env, VecCausalRep) else env.reset()[0]
        for _ in range(4):
            action = self.agents[agent_index].predict(observation)[0]
            observation = env.step(action if np.ndim(action) else int(action))[0]
            assert get_weight_bytes(env) == self.expected_weights[agent_index]

    def save_agent_and_env(self, agent_index, env_index):
        self.agents[agent_index].save(file := io.BytesIO())
        self.saved_agent = (
            type(self.agents[agent_index]),
            file.getvalue(),
            self.expected_weights[agent_index],
        )
        save(self.envs[env_index], self.output_directory / "env")

    def load_agent(self, agent_index, env_index):
        algorithm, contents, self.expected_weights[agent_index] = self.saved_agent
        try:
            self.agents[agent_index] = algorithm.load(
                io.BytesIO(contents), (*self.envs[:2], None)[env_index]
            )
            if env_index < 2:
                self.run_predict_loop(agent_index, env_index)
        except RepresentationError as error:
            raise AssertionError("load(file, env) must not raise RepresentationError.") from error

    def set_parameters(self, agent_index, _):
        if isinstance(self.agents[agent_index], self.saved_agent[0]):
            self.agents[agent_index].set_parameters(io.BytesIO(self.saved_agent[1]))
            self.expected_weights[agent_index] = self.saved_agent[2]

    def load_env(self, _, env_index):
        load(self.envs[env_index], self.output_directory / "env")

    def load_env_from_agent(self, agent_index, env_index):
        load(self.envs[env_index], self.agents[agent_index])
        assert get_weight_bytes(self.envs[env_index]) == self.expected_weights[agent_index]

    def freeze_env(self, _, env_index):
        if self.envs[env_index].component.identity:
            freeze(self.envs[env_index])
            self.frozen[env_index] = True

    def unfreeze_env(self, _, env_index):
        unfreeze(self.envs[env_index])
        self.frozen[env_index] = False

    def step_env(self, _, env_index):
        initial_weights, wrapper = get_weight_bytes(self.envs[env_index]), self.envs[env_index]
        is_gymnasium = isinstance(wrapper, gym.Env | gym.vector.VectorEnv)
        run_steps = run_random_steps if is_gymnasium else run_random_vec_steps
        run_steps(wrapper, 12)
        assert not self.frozen[env_index] or get_weight_bytes(wrapper) == initial_weights


OPERATIONS = [name for name in vars(AgentStateMachine) if not name.startswith("_")]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(list(ALGORITHMS)), min_size=2, max_size=2),
    st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 1), st.integers(0, 2)),
        min_size=6,
        max_size=12,
    ),
)
@pytest.mark.slow
def test_agent_uses_its_representation_after_any_operation_sequence(
    tmp_path, algorithms, operations
):
    machine = AgentStateMachine(algorithms, tmp_path)
    for name, agent_index, env_index in operations:
        with suppress(RepresentationError):
            getattr(machine, name)(agent_index, env_index)
    for agent_index in range(2):  # each agent still stores its representation
        machine.load_env_from_agent(agent_index, 0)
        machine.evaluate_agent(agent_index, 0)
