"""The wrapper that begins each episode with a fixed sequence of actions."""

from copy import copy
from typing import Any

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from effectwrap.core.transitions import APPLIED_ACTION
from effectwrap.core.types import Action, Env, Info, Observation, Step
from effectwrap.spaces.actions import parse_action_sequence
from effectwrap.wrappers.stack.traversal import get_components


class ProbeWrapper(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Replaces the agent's first actions of each episode by a probe's.

    They are ordinary steps, so they count toward the agent's steps and its return. Each has
    `info["is_probe"]`, and tells an outer `CausalRepWrapper` the action that was applied.

    Args:
        env: A single Gymnasium env.
        probe: The result of `find_probe`, or a sequence of actions.

    Raises:
        ValueError: An action is not in the env's space, or a learner is inside this wrapper.

    Examples:
        >>> from effectwrap import CausalRepWrapper, make
        >>> env = CausalRepWrapper(ProbeWrapper(make("CartPole-v1"), [0, 1]))
        >>> _ = env.reset()
        >>> [env.step(1)[-1]["is_probe"] for _ in range(3)]
        [True, True, False]
    """

    def __init__(self, env: Env, probe: Any) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(f"env is a {type(env).__name__}. Put a ProbeWrapper in each sub-env.")
        if any(component.is_learner for component in get_components(env)):
            raise ValueError("Put ProbeWrapper inside the bonus and the representation.")
        self.probe_actions, self._step_count = parse_action_sequence(probe, env.action_space), 0
        RecordConstructorArgs.__init__(self, probe=self.probe_actions.tolist())
        gym.Wrapper.__init__(self, env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, Info]:
        self._step_count = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Action) -> Step:
        extra: Info = {"is_probe": self._step_count < len(self.probe_actions)}
        if extra["is_probe"]:
            extra[APPLIED_ACTION] = action = copy(self.probe_actions[self._step_count])
        self._step_count += 1
        observation, reward, terminated, truncated, info = self.env.step(copy(action))
        return observation, reward, terminated, truncated, extra | info
