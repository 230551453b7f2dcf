"""Where an agent's state is stored, how large it is, and that older formats still open."""

import copy
import gc
import io
import json
import lzma
import pickle
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv

from effectwrap import (
    AdaptiveCurriculum,
    CausalRepWrapper,
    CheckpointError,
    ControlledEffectBonus,
    InterventionCurriculum,
    StandalonePolicy,
    load,
    make,
    metrics,
    save,
)
from effectwrap.sb3 import RepresentationError, VecCausalRep
from effectwrap.wrappers.stack import traversal
from tests.toys import FAST_SETTINGS, Walker, make_learner_stack, run_random_steps, snapshot_state

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_4 = json.loads((FIXTURES / "format_4.json").read_text())
FORMAT_4_SETTINGS = {"width": 8, "batch_size": 8, "warmup_updates": 20}


def make_representation(**settings):
    return CausalRepWrapper(Walker(continuous=True), FAST_SETTINGS, **settings)


def extract_fixture(name, directory):
    (path := directory / name).write_bytes(lzma.decompress((FIXTURES / f"{name}.xz").read_bytes()))
    return path


def make_format_4_stack(name):
    env = make("KeyDoor")
    if name == "pendulum":
        env = AdaptiveCurriculum(make("Pendulum-v1", max_episode_steps=20), window=2, success=-1e4)
    bonus = ControlledEffectBonus(env, FORMAT_4_SETTINGS, record=True)
    return CausalRepWrapper(bonus, FORMAT_4_SETTINGS, size=4)


def collect_actions(select_action, env):
    observation, actions = env.reset(seed=0)[0], []
    for _ in range(20):
        observation = env.step(action := select_action(observation))[0]
        actions.append(action.item())
    return actions


@pytest.mark.parametrize("name", ["pendulum", "maze"])
def test_format_4_checkpoint_gives_the_outputs_that_it_gave(name, tmp_path):
    def get_raw(observation):
        return observation["observation"] if name == "maze" else observation[:3]

    load(
        env := make_format_4_stack(name), extract_fixture(f"format_4_{name}.safetensors", tmp_path)
    )
    assert metrics(env) == pytest.approx(FORMAT_4[name]["metrics"])
    env.action_space.seed(1)
    previous, rows = env.reset(seed=1)[0], []
    for _ in range(19):
        observation, *_, info = env.step(action := env.action_space.sample())
        effect = env.env.explain(get_raw(previous), action, get_raw(observation)).controlled
        values = observation["causal_rep"] if name == "maze" else observation
        rows.append([*values, np.abs(effect).sum(), info["novelty"]])
        previous = observation
        assert info["total_reward"] == info["extrinsic_reward"] + info["intrinsic_reward"]
    expected = np.array(FORMAT_4[name]["outputs"])[:, :-1]  # the last column is the bonus
    np.testing.assert_allclose(rows, expected, rtol=1e-3, atol=1e-4)
    assert env.scale == pytest.approx(FORMAT_4[name]["metrics"]["cen_scale"])


@pytest.mark.parametrize(
    "source", ["load", "set_parameters", "policy", "saved again", "standalone"]
)
def test_format_4_agent_gives_the_actions_that_it_gave(source, tmp_path):
    path, env = extract_fixture("format_4_agent.zip", tmp_path), make_format_4_stack("pendulum")
    if source == "standalone":
        policy = StandalonePolicy.load(extract_fixture("format_4_standalone.safetensors", tmp_path))
        actions = collect_actions(policy, make("Pendulum-v1"))
    else:
        agent = PPO.load(path)
        if source == "set_parameters":
            agent = PPO("MlpPolicy", env, policy_kwargs={"net_arch": [4]})
            agent.set_parameters(path)
        elif source == "policy":
            agent = ActorCriticPolicy.load(extract_fixture("format_4_policy.pth", tmp_path))
        elif source == "saved again":
            agent.save(file := io.BytesIO())
            agent = PPO.load(file)
        load(env, agent)
        assert metrics(env) == pytest.approx(FORMAT_4["pendulum"]["metrics"])
        assert env.component.identity == FORMAT_4["identity"]
        env = CausalRepWrapper(make("Pendulum-v1"), FORMAT_4_SETTINGS, size=4)
        actions = collect_actions(lambda x: agent.predict(x, deterministic=True)[0], env)
    np.testing.assert_allclose(actions, FORMAT_4["actions"], atol=1e-5)


@pytest.mark.parametrize("name", ["format_1_agent.zip", "format_4_agent_from_1.zip"])
def test_format_1_entry_survives_being_saved_without_a_wrapper(name, tmp_path):
    PPO.load(extract_fixture(name, tmp_path)).save(file := io.BytesIO())
    policy, env = StandalonePolicy(PPO.load(file)), make("Pendulum-v1")
    observation = env.reset(seed=0)[0]
    for _ in range(40):
        observation = env.step(action := policy(observation))[0]
    expected = json.loads((FIXTURES / "format_1_agent.json").read_text())["fortieth_action"]
    np.testing.assert_allclose(action, expected, atol=1e-4)


@pytest.mark.parametrize("version", ["2", "3"])
def test_unreleased_formats_are_rejected(version, tmp_path):
    save_file({"x": np.zeros(1)}, path := tmp_path / "a.safetensors", {"effectwrap": version})
    with pytest.raises(CheckpointError, match=rf"format {version}.*\(1, 4, 5\)"):
        load(make_representation(), path)


def test_earlier_checkpoint_loads_into_a_wrapper_that_has_trained_further(tmp_path):
    env = ControlledEffectBonus(make("Pendulum-v1"), FAST_SETTINGS, train_every=10_000)
    run_random_steps(env, 50)
    save(env, tmp_path / "early")
    run_random_steps(env, 1100)
    load(env, tmp_path / "early")
    run_random_steps(env, 50)
    assert env.component.learner.transitions == 100


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16])
def test_representation_survives_a_copy_of_the_state_dict(dtype):
    source = A2C("MlpPolicy", make_representation()).learn(40)
    weights = {
        name: tensor.to(dtype).clone() for name, tensor in source.policy.state_dict().items()
    }
    A2C("MlpPolicy", env := make_representation(seed=1)).policy.load_state_dict(weights)
    assert env.component.identity == repr(source.effectwrap_representation)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_representation_travels_with_the_actor_alone(algorithm):
    source = algorithm("MlpPolicy", make_representation(), buffer_size=99).learn(40)
    assert sum("effectwrap" in name for name in source.policy.state_dict()) == 1
    target = algorithm("MlpPolicy", env := make_representation(seed=1), buffer_size=99)
    target.actor.load_state_dict(source.actor.state_dict())
    assert env.component.identity == repr(source.effectwrap_representation)


def test_building_target_networks_leaves_the_envs_state_alone():
    run_random_steps(env := make_learner_stack(Walker()), 40)
    DQN("MlpPolicy", env, buffer_size=99)
    run_random_steps(env, 40)
    assert env.component.learner.transitions == 80


def test_complete_weights_without_the_key_are_rejected_and_partial_ones_load():
    model = A2C("MlpPolicy", make_representation()).learn(40)
    weights = {name: torch.zeros_like(weight) for name, weight in model.policy.named_parameters()}
    with pytest.raises(RepresentationError, match="effectwrap_representation"):
        model.policy.load_state_dict(weights)
    assert model.policy.log_std.any()
    model.policy.load_state_dict({"log_std": weights["log_std"]}, strict=False)
    assert not model.policy.log_std.any()


def test_state_dicts_of_equal_agents_are_equal():
    model = A2C("MlpPolicy", make_representation()).learn(40)
    model.save(file := io.BytesIO())
    for _ in range(5):
        torch.testing.assert_close(A2C.load(file).policy.state_dict(), model.policy.state_dict())


def test_bonus_is_compressed_in_the_file_and_absent_from_the_policy():
    model = PPO("MlpPolicy", env := ControlledEffectBonus(Walker()), n_steps=64).learn(64)
    model.save(file := io.BytesIO())
    assert len(file.getvalue()) < 4e6
    assert not any("effectwrap" in name for name in model.policy.state_dict())
    policy = PPO.load(file, restored := ControlledEffectBonus(Walker())).policy
    assert snapshot_state(restored) == snapshot_state(env)
    assert len(pickle.dumps(copy.deepcopy(policy))) < 5e5


def test_deep_copy_of_a_model_has_the_whole_state():
    A2C("MlpPolicy", env := make_learner_stack(Walker())).learn(40).save(file := io.BytesIO())
    load(restored := make_learner_stack(Walker()), copy.deepcopy(A2C.load(file)))
    assert snapshot_state(restored) == snapshot_state(env)


def make_worker_env():
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    venv = make_vec_env("CartPole-v1", 2, wrapper_class=InterventionCurriculum, **options)
    return VecCausalRep(venv, FAST_SETTINGS)


def test_save_after_keyboard_interrupt_keeps_the_workers_state():
    model = A2C("MlpPolicy", env := make_worker_env()).learn(400)
    expected = metrics(env)
    for process in env.unwrapped.processes:
        process.terminate()  # in a background job, SIGINT would be ignored
        process.join()
    with pytest.warns(UserWarning, match="latest snapshot"):
        model.save(file := io.BytesIO())
    A2C.load(file, restored := make_worker_env())
    assert metrics(restored)["causalcf_updates"] == expected["causalcf_updates"]
    assert metrics(restored)["curriculum_episodes"] >= expected["curriculum_episodes"] / 3 > 0
    restored.close()


def test_close_during_a_pending_step_succeeds():
    make_env = lambda: InterventionCurriculum(gym.make("Pendulum-v1"))  # noqa: E731
    (envs := gym.vector.AsyncVectorEnv([make_env], context="fork")).reset()
    envs.step_async(envs.action_space.sample())
    envs.close(terminate=True)
    assert not envs.processes[0].is_alive()


def test_each_worker_receives_only_its_own_entry(monkeypatch):
    model, sizes = A2C("MlpPolicy", env := make_worker_env()).learn(20), []
    env_method = env.unwrapped.env_method

    def record_call(name, *args, **keywords):
        if args and getattr(args[0], "func", None) is traversal._call_at_address:
            sizes.append(len(args[0].args[1]))
        return env_method(name, *args, **keywords)

    monkeypatch.setattr(env.unwrapped, "env_method", record_call)
    load(env, model)
    assert sizes == [1] * 4  # validation and loading, in two workers
    env.close()


def test_closed_trials_are_freed_without_the_automatic_collector():
    components = weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(12):
            A2C("MlpPolicy", env := ControlledEffectBonus(Walker(), FAST_SETTINGS)).learn(5)
            components.add(env.component)
            env.close()
    finally:
        gc.enable()
    assert len(components) <= 5
