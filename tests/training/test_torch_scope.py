"""Training is independent of torch's global state, and leaves it unchanged."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.nn.utils import parameters_to_vector

from effectwrap import CausalRepWrapper, ControlledEffectBonus
from effectwrap.training.torch_scope import build_seeded_network, resolve_device
from tests.toys import FAST_SETTINGS, Noise, get_weights, run_random_steps

CPU = torch.device("cpu")
BOX = spaces.Box(-1, 1, (3,))


@pytest.mark.parametrize("space", [None, spaces.Box(0, 255, (24, 24, 3), np.uint8)])
@pytest.mark.parametrize("mode", ["episode", "constant"])
def test_only_float32_reaches_the_device_for_any_default_dtype(space, mode):
    class NoFloat64(torch.overrides.TorchFunctionMode):
        """Fails on any float64 tensor, as the MPS back end does."""

        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    torch.set_default_dtype(torch.float64)
    try:
        env = CausalRepWrapper(
            ControlledEffectBonus(Noise(space), FAST_SETTINGS), FAST_SETTINGS, mode=mode
        )
        with NoFloat64():
            run_random_steps(env, 30)
            env.predict([0, 1])
    finally:
        torch.set_default_dtype(torch.float32)
    assert env.component.learner.updates == env.env.component.learner.updates == 2


def test_auto_device_is_cpu_and_does_not_query_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("CUDA was queried."))
    assert resolve_device("auto") == torch.device("cpu")


def build_custom_network():
    """Use sampling functions that torch's built-in layers do not."""
    template = torch.empty(20)
    tensors = [
        torch.rand(20),
        torch.randn(20),
        torch.rand_like(template),
        torch.randn_like(template),
        torch.randperm(20).float(),
        torch.randint(9, (20,)).float(),
        torch.empty(20).bernoulli_(0.5),
        nn.init.trunc_normal_(torch.empty(20)),
        torch.randn(20, generator=torch.Generator().manual_seed(1)),
    ]
    nn.Dropout()(torch.ones(20))
    return nn.ParameterList(tensors)


@pytest.mark.parametrize(
    "factory",
    [
        partial(nn.GRU, 4, 4),
        partial(nn.Conv2d, 3, 4, 3),
        partial(nn.EmbeddingBag, 9, 4),
        partial(ActorCriticPolicy, BOX, BOX, lambda _: 0.1, use_sde=True),
        build_custom_network,
    ],
)
def test_private_generator_gives_the_same_weights_as_manual_seed(factory):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(7)
        expected = parameters_to_vector(factory().parameters())
    global_state = torch.get_rng_state()
    network = build_seeded_network(factory, 7, CPU)
    assert torch.equal(parameters_to_vector(network.parameters()), expected)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_sampling_in_another_thread_is_independent_of_network_construction():
    def build_network(samples):
        with ThreadPoolExecutor(1) as executor:
            samples.append(executor.submit(torch.rand, 3).result())
        return nn.Linear(4, 4)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        expected_samples = [torch.rand(3), torch.rand(3)]
        torch.default_generator.manual_seed(0)
        network = build_seeded_network(partial(build_network, samples := []), 7, CPU)
        torch.testing.assert_close([*samples, torch.rand(3)], expected_samples)
    assert torch.equal(
        network.weight, build_seeded_network(partial(nn.Linear, 4, 4), 7, CPU).weight
    )


@pytest.mark.parametrize(
    "wrapper", [ControlledEffectBonus, CausalRepWrapper, partial(CausalRepWrapper, mode="constant")]
)
def test_wrappers_built_in_threads_have_equal_weights_and_keep_the_global_generator(wrapper):
    global_state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as executor:
        envs = list(executor.map(lambda _: wrapper(Noise(), FAST_SETTINGS), range(12)))
    assert len({get_weights(env).tobytes() for env in envs}) == 1
    assert torch.equal(torch.get_rng_state(), global_state)
