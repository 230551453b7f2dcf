"""The stateful object inside each wrapper, and the hooks through which adapters drive it."""
# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Array, Frames, Indices, Info, Mask, Observation

FORMAT_VERSION = 5
Mode = Literal["train", "eval", "auto"]
Source = Literal["user", "agent", "controller"] | None


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not match the env. Nothing was changed."""


@dataclass(frozen=True)
class StateDict:
    """A component's persistent state. It excludes the replay buffer and episode state."""

    description: dict[str, Any]
    """JSON values."""
    arrays: dict[str, Array]
    version: int = FORMAT_VERSION
    """The checkpoint format that `description` and `arrays` follow."""
    is_broadcast: bool = False
    """It may be loaded many times, so a curriculum must not take its random generator."""

    def validate_arrays(self, templates: dict[str, Array]) -> None:
        """Raise `CheckpointError` unless each template has a finite array of its name and shape."""
        for name, template in templates.items():
            if (array := self.arrays.get(name)) is None:
                problem = "is missing"
            elif array.shape != template.shape:
                problem = f"has shape {array.shape}, expected {template.shape}"
            elif not np.isfinite(array).all():
                problem = "is not finite"
            else:
                continue
            raise CheckpointError(f"Checkpoint array {name!r} {problem}. Use another checkpoint.")


class AgentInfo(NamedTuple):
    """How a learning agent uses rewards."""

    gamma: float | None
    relabels_rewards: bool
    """It recomputes the task's rewards, as HER does."""
    maximizes_entropy: bool
    """It adds its policy's entropy to the return, as SAC does."""


class Component(ABC):
    """The logic and state of one wrapper, independent of the env API.

    Every hook does nothing by default. `envs` are indices into the batch of envs, and a single
    env is a batch of one.
    """

    name: ClassVar[str]
    """The component's key in a checkpoint, and the prefix of its metrics."""
    title: ClassVar[str]
    """The wrapper's name in messages."""
    is_learner: ClassVar[bool] = False
    """It trains a network on observations and actions."""
    is_optional: ClassVar[bool] = False
    """It stores only its progress, so it can join a stack that was saved without it."""
    reads_applied_actions: ClassVar[bool] = False
    """Its hooks get the actions in `info["applied_action"]`, where those are reported."""
    modifies_rewards: ClassVar[bool] = False
    modifies_observations: ClassVar[bool] = False

    settings: Any = None
    observation_space: Any = None
    """One env's space after `transform_observations`, if `modifies_observations`."""
    frozen = False
    requested_mode: Mode = "auto"
    detected_mode: Mode = "auto"
    """Stays "auto" while no SB3 agent acts in the env."""
    source: Source = None
    """Whether the state was loaded from a file by the user, belongs to an agent, or belongs to a
    controller that an outer wrapper calls."""
    is_loaded = False

    @property
    def mode(self) -> Mode:
        """The effective mode: the requested one overrides the detected one."""
        return self.detected_mode if self.requested_mode == "auto" else self.requested_mode

    @property
    def is_trained(self) -> bool:
        """Whether the output is meaningful without further learning."""
        return True

    @property
    def is_learning(self) -> bool:
        """Whether the current step may update the persistent state."""
        return not self.frozen and self.mode != "eval"

    def on_attach(self, outer_layers: Sequence[Any]) -> None:
        """Called before the stack is reset, with the enclosing wrappers, innermost first."""

    def on_training_start(self, agent: AgentInfo) -> None:
        """Called as an SB3 agent starts to learn."""

    def before_reset(self, inner_env: Any, envs: Indices) -> None:
        """Called before an explicit reset of `inner_env`."""

    def read_batch(self, observations: Observation) -> Frames:
        """Convert a vector env's observations to the `frames` that the hooks receive."""
        return []

    def read_list(self, observations: Sequence[Observation]) -> Frames:
        """As `read_batch`, for a list of single observations."""
        return []

    def on_episode_start(self, envs: Indices, frames: Frames) -> None:
        """Called with the first observations of these envs' episodes."""

    def on_transition(
        self, envs: Indices, actions: Action, frames: Frames, intervened: Mask
    ) -> None:
        """Called with these envs' actions and true successors, which never span a reset."""

    def on_skipped_step(self, envs: Indices) -> None:
        """Called for a step with no true successor, such as an automatic reset."""

    def after_step(self, inner_env: Any, outcome: StepOutcome) -> None:
        """Called once per step, with the results of all envs."""

    def transform_observations(self, observations: Observation, envs: Indices | int) -> Observation:
        """Return the agent's observations: a batch, or a single one if `envs` is an int."""
        return observations

    def transform_rewards(self, outcome: StepOutcome) -> Array:
        """Return the agent's rewards. Called once per step, if `modifies_rewards`."""
        return outcome.rewards

    def get_info(self, envs: int | slice) -> Info:
        """Return extra info entries of the latest step, if `modifies_rewards`."""
        return {}

    def get_setting(self, name: str) -> Any:
        """Return the current value of a setting."""
        return getattr(self.settings, name)

    def render_images(self) -> dict[str, Array]:
        """Return RGB images for a log."""
        return {}

    def validate_state(self, state: StateDict) -> None:
        """Raise `CheckpointError` unless `load_state_dict` would succeed."""

    @abstractmethod
    def get_metrics(self) -> dict[str, float]:
        """Return scalars for a log."""

    @abstractmethod
    def state_dict(self) -> StateDict:
        """Return a copy of the persistent state."""

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None:
        """Load a state in the current format that has passed `validate_state`."""
