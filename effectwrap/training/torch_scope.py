"""Runs torch independently of the caller's modes, without changing its global state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

Module = TypeVar("Module", bound=torch.nn.Module)

_SAMPLERS = {
    *("rand", "randn", "randint", "randperm", "random", "uniform", "normal", "log_normal"),
    *("bernoulli", "multinomial", "poisson", "exponential", "geometric", "cauchy"),
}
_LIKE_SAMPLERS = {"rand_like": torch.Tensor.uniform_, "randn_like": torch.Tensor.normal_}


def resolve_device(name: str) -> torch.device:
    """Return the device called `name`, or raise `ValueError` if it is unavailable."""
    # "auto" is the CPU: per-step transfers are slow, and CUDA is not fork-safe.
    device = torch.device("cpu" if name == "auto" else name)
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(
            f"device={name!r} is not available here ({error}). Pass device='cpu'."
        ) from None
    return device


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a CPU with native bfloat16 matrix multiplication."""
    # Older versions of torch lack get_capabilities.
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


@contextmanager
def enable_gradients(device: torch.device) -> Iterator[None]:
    """Enable gradients and disable autocast, even if the caller is under `inference_mode`."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def disable_gradients(device: torch.device) -> Iterator[None]:
    """Disable gradients and autocast."""
    # Entering autocast, even to turn it off, costs as much as a small forward pass.
    is_autocast = torch.is_autocast_enabled(device.type)
    no_autocast = torch.autocast(device.type, enabled=False) if is_autocast else nullcontext()
    with torch.inference_mode(), no_autocast:
        yield


class _GeneratorMode(torch.overrides.TorchFunctionMode):
    """Redirects the current thread's random sampling from the global generator to a private one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in _LIKE_SAMPLERS:  # they have no generator parameter in older versions of torch
            generator = kwargs.pop("generator", None) or self._generator
            return _LIKE_SAMPLERS[name](torch.empty_like(*args, **kwargs), generator=generator)
        if "generator" in kwargs or name.removesuffix("_") in _SAMPLERS:
            kwargs["generator"] = kwargs.get("generator") or self._generator
        elif "dropout" in name and "training" in kwargs:
            # Dropout takes no generator. Constructors run a forward pass only to infer shapes.
            kwargs["training"] = False
        return function(*args, **kwargs)


def build_seeded_network(factory: Callable[[], Module], seed: int, device: torch.device) -> Module:
    """Build a network from `seed` without using the global generator, which threads share."""
    with enable_gradients(device), torch.device("cpu"), _GeneratorMode(seed):
        return factory().to(device, torch.float32)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Convert `tensor` to an array, which shares its memory if it is on the CPU."""
    return tensor.detach().cpu().numpy()
