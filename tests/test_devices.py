"""The wrappers' networks and the agent may each be on any device. The CUDA cases need a GPU."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import (
    CausalRepWrapper,
    StandalonePolicy,
    collect,
    evaluate_protocols,
    fit_cen,
    freeze,
    load,
    make,
    save,
)
from effectwrap.evaluation import ground_truth, mask_f1
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import (
    FAST_SETTINGS,
    Noise,
    Walker,
    make_learner_stack,
    run_random_steps,
    snapshot_state,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
CUDA = pytest.param("cuda", marks=needs_cuda)
IMAGE = spaces.Box(0, 255, (24, 24, 3), np.uint8)
ENVS = {
    "vector": partial(Walker, continuous=True),
    "maze": partial(make, "KeyDoor"),
    "pixels": partial(make, "KeyDoor", observation="pixels"),
    "dict": partial(Noise, spaces.Dict(image=IMAGE, code=spaces.Discrete(5))),
}


def collect_outputs(env):
    steps = run_random_steps(env, 30, seed=1)
    observations = [spaces.flatten(env.observation_space, step[0]) for step in steps]
    return np.column_stack([observations, [step[4]["intrinsic_reward"] for step in steps]])


@needs_cuda
@pytest.mark.parametrize("mode", ["episode", "constant"])
@pytest.mark.parametrize("name", ENVS)
def test_gpu_checkpoint_gives_the_same_outputs_on_the_cpu(name, mode, tmp_path):
    def make_stack(device):
        env = make_learner_stack(ENVS[name](), device=device).env
        return CausalRepWrapper(env, FAST_SETTINGS, device=device, mode=mode)

    run_random_steps(trained := make_stack("cuda"), 100)
    for wrapper in (trained, trained.env):
        assert wrapper.component.learner.updates > 3
        assert next(wrapper.component.learner.network.parameters()).is_cuda
    save(trained, path := tmp_path / "stack.safetensors")
    outputs = []
    for env in (make_stack("cuda"), make_stack("cpu")):
        load(env, path)
        assert snapshot_state(env) == snapshot_state(trained)
        freeze(env)
        outputs.append(collect_outputs(env))
    np.testing.assert_allclose(*outputs, atol=0.02)


@needs_cuda
@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_on_a_gpu_trains_independently(copy_env):
    run_random_steps(env := make_learner_stack(device="cuda"), 40)
    before = snapshot_state(env)
    run_random_steps(clone := copy_env(env), 40)
    assert snapshot_state(env) == before != snapshot_state(clone)


@needs_cuda
def test_cuda_generator_is_unchanged():
    before = torch.cuda.get_rng_state()
    run_random_steps(make_learner_stack(ENVS["pixels"](), device="cuda"), 40)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@needs_cuda
def test_offline_fit_on_a_gpu_ignores_distractors():
    maze = ENVS["pixels"]
    model = fit_cen(collect(maze(), 3000, progress=False), 800, progress=False, device="cuda")
    assert mask_f1(model, ground_truth(maze(), 200, seed=1))["controlled"].f1 > 0.75


@pytest.mark.parametrize("wrapper_device", ["auto", CUDA])
@pytest.mark.parametrize("agent_device", ["cpu", CUDA])
@pytest.mark.parametrize("agent", [partial(PPO, n_steps=64), partial(SAC, batch_size=8)])
def test_agent_on_any_device_is_evaluated_and_deployed(
    agent, agent_device, wrapper_device, tmp_path
):
    pendulum = partial(make, "Pendulum-v1", max_episode_steps=20)
    settings = FAST_SETTINGS | {"device": wrapper_device}
    env = VecCausalRep(VecControlledEffectBonus(DummyVecEnv([pendulum]), settings), settings)
    model = agent("MlpPolicy", env, device=agent_device, seed=0).learn(128)
    StandalonePolicy(model).save(path := tmp_path / "policy.safetensors")
    live, loaded = (
        evaluate_protocols(policy, pendulum, protocols="none", episodes=1)["none"].returns
        for policy in (model, StandalonePolicy.load(path))
    )
    np.testing.assert_allclose(loaded, live, rtol=1e-3)
    assert model.policy.device.type == agent_device
