"""Finds SB3's running loop on the call stack. No other module reads the frames of SB3's agents.

`tests/sb3/test_detection.py` fails if a name that is used here changes.
"""

from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from effectwrap.core.component import Mode
from effectwrap.core.types import Layer
from effectwrap.wrappers.stack.frames import ENV_METHODS, iter_frames
from effectwrap.wrappers.stack.traversal import iter_layers

_TRAINING_METHODS = {"learn", "_setup_learn", "collect_rollouts"}
_EVALUATION_FUNCTIONS = {"evaluate_policy", "enjoy"}
_SB3_PACKAGES = {"stable_baselines3", "sb3_contrib", "rl_zoo3"}
_CALLBACK_METHODS = {name for name in vars(BaseCallback) if name.startswith("on_")}
_RELEVANT_NAMES = _TRAINING_METHODS | _EVALUATION_FUNCTIONS | _CALLBACK_METHODS | ENV_METHODS


class Loop(NamedTuple):
    """A running call of `learn` or `evaluate_policy`."""

    mode: Mode = "auto"
    agent: Any = None
    """A model; in evaluation, possibly a policy or any other object with `predict`."""
    env: Any = None
    sums_rewards: bool = False
    """It evaluates, and has found no monitor from which to read returns."""
    learns_from_returns: bool = False
    """It trains by evaluating policies, as ARS does."""
    has_async_eval: bool = False
    """It trains on envs other than the model's."""
    is_overridden: bool = False
    """It is a subclass's own code, which may also use the agent in other envs."""


def find_loop(env: Layer | None = None) -> Loop:
    """Return the loop that is stepping `env`; or without `env`, the one that calls its agent."""
    loop = _find_innermost_loop(stop_at_env=env is None)
    layers = iter_layers(loop.env) if loop.env else ()
    return loop if env is None or any(layer is env for layer in layers) else Loop()


def find_constructing_model() -> BaseAlgorithm | None:
    """Return the model whose `_setup_model` is running, in its constructor or in `load`."""
    for frame in iter_frames():
        if frame.f_code.co_name == "_setup_model":
            owner = frame.f_locals.get("self")
            return owner if isinstance(owner, BaseAlgorithm) else None
    return None


def find_calling_layer() -> Any:
    """Return the env or wrapper from whose `step` or `reset` the caller was called, if any."""
    frames = (frame for frame in iter_frames() if frame.f_code.co_name in ENV_METHODS)
    return next((frame.f_locals.get("self") for frame in frames), None)


def _find_innermost_loop(*, stop_at_env: bool) -> Loop:
    """Code in a callback is the user's, so it belongs to no loop."""
    for frame in iter_frames():
        if (name := frame.f_code.co_name) not in _RELEVANT_NAMES:
            continue
        if name in ENV_METHODS:
            if stop_at_env:
                break
            continue
        variables, caller = frame.f_locals, frame.f_back or frame
        if isinstance(owner := variables.get("self"), BaseCallback):
            break
        package = (frame.f_globals.get("__package__") or "").partition(".")[0]
        if name in _TRAINING_METHODS and isinstance(owner, BaseAlgorithm):
            has_async_eval = name == "_setup_learn" and bool(caller.f_locals.get("async_eval"))
            return Loop(
                "train",
                owner,
                owner.env,
                has_async_eval=has_async_eval,
                is_overridden=package not in _SB3_PACKAGES,
            )
        if name in _EVALUATION_FUNCTIONS and package in _SB3_PACKAGES:
            env = variables.get("env")
            if caller.f_code.co_name == "evaluate_candidates":
                return Loop("train", caller.f_locals["self"], env, learns_from_returns=True)
            sums_rewards = not variables.get("is_monitor_wrapped", True)
            return Loop("eval", variables.get("model"), env, sums_rewards=sums_rewards)
    return Loop()
