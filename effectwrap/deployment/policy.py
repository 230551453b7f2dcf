"""A trained agent that runs on raw observations, without an env."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from effectwrap.causalcf.representation import Representation, compute_identity
from effectwrap.checkpoint.files import read_checkpoint, write_atomically, write_checkpoint
from effectwrap.config.parsing import parse_boolean
from effectwrap.core.component import CheckpointError, StateDict
from effectwrap.core.types import Action, Array, Observation, PathLike, Space
from effectwrap.deployment.cloning import create_snapshot
from effectwrap.deployment.network import deserialize_policy, serialize_policy
from effectwrap.deployment.onnx_export import export_graph
from effectwrap.deployment.stages import (
    RepresentationStage,
    add_representation,
    build_stages,
    drop_env_stages,
    get_input_space,
    is_valid_frame,
)
from effectwrap.deployment.trained import (
    TrainedRepresentation,
    find_trained_representation,
    find_training_pipeline,
    read_settings,
    validate_representation,
)
from effectwrap.envs.causalworld.actors import Actor
from effectwrap.sb3.hooks import get_policy, unlink
from effectwrap.sb3.pipeline import PIPELINE
from effectwrap.spaces.actions import build_neutral_action, parse_action_sequence

_POLICY_KEY = "policy"


class StandalonePolicy:
    """An SB3 agent with its representation, frame stack, normalisation and recurrent state.

    Call it on each observation of an episode in order, as returned by the env inside those
    wrappers. It is a copy, unaffected by later training.

    Args:
        model: An SB3 model, with or without its env.
        deterministic: Whether to take the most probable action instead of sampling one.
        probe: The actions that begin each episode. The default is that of the training env.

    Raises:
        ValueError: The agent was trained under a wrapper that the policy cannot reproduce.

    Examples:
        >>> from stable_baselines3 import PPO
        >>> from effectwrap import CausalRepWrapper, make
        >>> model = PPO("MlpPolicy", CausalRepWrapper(make("CartPole-v1")), n_steps=64).learn(64)
        >>> policy, env = StandalonePolicy(model), make("CartPole-v1")
        >>> policy.reset()
        >>> policy(env.reset(seed=0)[0]) in env.action_space
        True
    """

    observation_space: Space
    """The space of the raw observations."""
    action_space: Space
    _probe: Array = np.zeros(0)

    def __init__(
        self, model: BaseAlgorithm, *, deterministic: bool = True, probe: Any = None
    ) -> None:
        if not isinstance(model, BaseAlgorithm):
            raise TypeError(f"model must be an SB3 model, such as a PPO, got {model!r}.")
        if "policy" not in model._get_torch_save_params()[0]:
            raise TypeError(
                f"StandalonePolicy needs a torch policy, and that of {type(model).__module__}."
                f"{type(model).__name__} is not one. Run an SBX agent in its wrapped env."
            )
        self._deterministic = parse_boolean("deterministic", deterministic)
        self._copy_model(model, find_trained_representation(model))
        if probe is not None:
            self._probe = parse_action_sequence(probe, self.action_space)

    @classmethod
    def load(cls, path: PathLike) -> "StandalonePolicy":
        """Load a file written by `save`. Any custom network class must already be imported.

        Raises:
            CheckpointError: The file is corrupt, or contains no policy.
        """
        stored = {name: copies[0] for name, copies in read_checkpoint(path).items()}
        if _POLICY_KEY not in stored:
            raise CheckpointError(
                f"{path} contains no policy. Write it with StandalonePolicy.save."
            )
        self = cls.__new__(cls)
        self._policy_kwargs, self._policy_state = {}, stored[_POLICY_KEY]
        self._deterministic = stored[PIPELINE].description["deterministic"]
        network = deserialize_policy(stored[_POLICY_KEY])
        self._build_pipeline(network, stored[PIPELINE], stored.get(Representation.name))
        return self

    def reset(self) -> None:
        """Begin an episode."""
        self._action: Action = None
        self._recurrent_state: Any = None
        self._has_gap, self._step_count = False, 0
        for stage in self._stages:
            if isinstance(stage, RepresentationStage):
                stage.reset()

    def __call__(
        self,
        observation: Observation,
        applied_action: Action = None,
        *,
        action_masks: Any = None,
        intervened: bool = False,
    ) -> Action:
        """Return the action for the episode's next observation.

        Args:
            observation: One observation, not a batch. If it is None or not finite, the last action
                is repeated, and the steps to and from it are skipped.
            applied_action: The action that was really carried out before this observation, if it
                was not the last one returned, as under a safety filter.
            action_masks: For a `MaskablePPO`, the actions that are allowed.
            intervened: Whether something other than the last action changed the env. The
                representation then skips this step, as it does in training.
        """
        previous_action = self._select_previous_action(applied_action)
        if (batch := _read_observation(observation, self.observation_space)) is None:
            self._has_gap = True
            return copy(
                self._action
                if self._action is not None
                else build_neutral_action(self.action_space)
            )
        for stage in self._stages:
            batch = stage(batch, previous_action, intervened or self._has_gap)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        actions, self._recurrent_state = self._network.predict(
            batch, self._recurrent_state, deterministic=self._deterministic, **masks
        )
        if self._step_count < len(self._probe):
            actions = self._probe[[self._step_count]]
        self._action, self._has_gap = actions[0].copy(), False
        self._step_count += 1
        return actions[0]

    def estimate_variables(self) -> dict[str, tuple[Any, Any]]:
        """Return `{name: (mean, standard deviation)}` for this episode, in each variable's units.

        Raises:
            RuntimeError: The agent has no representation, or no estimator from `fit_estimator`.
        """
        return self._get_representation().estimate_variables(0)

    def get_anomaly_score(self) -> float:
        """Return a number that is higher the less the last 32 steps fit the trained model.

        Raises:
            RuntimeError: The agent has no representation.
        """
        return self._get_representation().get_anomaly_score(0)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, without pickle.

        Raises:
            ValueError: The model's `policy_kwargs` contain a value that requires pickle.
        """
        options = {"deterministic": self._deterministic, "probe": self._probe.tolist()}
        description = self._pipeline.description | options
        stored = {
            _POLICY_KEY: self._policy_state or serialize_policy(self._network, self._policy_kwargs),
            PIPELINE: StateDict(description, self._pipeline.arrays),
            Representation.name: self._representation,
        }
        write_checkpoint(path, {name: [entry] for name, entry in stored.items() if entry})

    def export_onnx(self, path: PathLike) -> None:
        """Write one deterministic step as an ONNX graph. It needs the extra `onnx`.

        The inputs are `observation`, or each key of a Dict; `memory`; and optionally
        `applied_action`. The outputs are `action` and `next_memory`; and with a representation
        `anomaly_score` and any `estimate:<name>`. Each is a batch of one.

        Raises:
            ValueError: The observations do not fit in float32, or a key has a reserved name.
        """
        network = _clone_policy(self._network)
        write_atomically(
            path, export_graph(self._stages, network, self.observation_space, self._probe)
        )

    def _get_representation(self) -> Representation:
        for stage in self._stages:
            if isinstance(stage, RepresentationStage):
                return stage.representation
        raise RuntimeError("This agent has no representation. Train it under CausalRepWrapper.")

    def _select_previous_action(self, applied_action: Action) -> Action:
        if applied_action is None:
            return self._action
        values, shape = np.asarray(applied_action, float), self.action_space.shape or ()
        if values.size != math.prod(shape):
            raise ValueError(
                f"applied_action has shape {values.shape}, expected {shape}. Pass one action of "
                f"{self.action_space}."
            )
        return values if self._action is not None and is_valid_frame(values) else self._action

    def _copy_model(
        self, model: BaseAlgorithm, trained: TrainedRepresentation | None, *, appended: bool = False
    ) -> None:
        pipeline, network = find_training_pipeline(model), _clone_policy(get_policy(model))
        self._policy_kwargs: dict[str, Any] = dict(model.policy_kwargs)
        self._policy_state: StateDict | None = None
        state = None if appended or trained is None else trained.state
        if appended:
            pipeline = drop_env_stages(pipeline)
        elif state is not None:
            if compute_identity(state) is None:
                raise ValueError(
                    "The agent's CausalRepWrapper was never trained or loaded. Train the agent, "
                    "or call effectwrap.load(env, path) on its env."
                )
            size = read_settings(state).size
            pipeline = add_representation(pipeline, network.observation_space, size)
        self._build_pipeline(network, pipeline, state)

    def _build_pipeline(
        self, network: BasePolicy, pipeline: StateDict, representation: StateDict | None
    ) -> None:
        self._network, self._pipeline, self._representation = network, pipeline, representation
        self.action_space = network.action_space
        if probe := pipeline.description.get("probe"):
            self._probe = parse_action_sequence(probe, self.action_space)
        self._stages = build_stages(pipeline, self.action_space, representation)
        self.observation_space = get_input_space(pipeline, network.observation_space)
        self.reset()


AnyPolicy = BaseAlgorithm | StandalonePolicy | Callable[[Observation], Action]
"""An SB3 model, or a function from an observation to an action."""


class FunctionPolicy:
    """Adapts a function to `StandalonePolicy`'s interface, and forwards `reset` if it has one."""

    def __init__(self, function: Callable[[Observation], Action]) -> None:
        self._function = function

    def reset(self) -> None:
        if callable(reset := getattr(self._function, "reset", None)):
            reset()

    def __call__(
        self, observation: Observation, applied_action: Action = None, *, intervened: bool = False
    ) -> Action:
        return self._function(observation)


RolloutPolicy = StandalonePolicy | FunctionPolicy


def build_rollout_policy(
    policy: AnyPolicy, trained: TrainedRepresentation | None, *, appended: bool
) -> RolloutPolicy:
    """Adapt `policy` for roll-outs. `appended` is whether the env appends the representation."""
    if isinstance(policy, StandalonePolicy):
        return create_snapshot(policy)()
    if isinstance(policy, BaseAlgorithm):
        if trained:
            validate_representation(policy, trained)
        standalone = StandalonePolicy.__new__(StandalonePolicy)
        standalone._deterministic = True
        standalone._copy_model(policy, trained, appended=appended)
        return standalone
    if not callable(policy):
        raise TypeError(
            "The policy must be an SB3 model or a function from an observation to an action, "
            f"got {policy!r}. For a built-in CausalWorld actor, use effectwrap.load_actor(task)."
        )
    return FunctionPolicy(policy)


def takes_representation(policy: AnyPolicy, raw_space: Space) -> bool:
    """Whether `policy` expects a representation appended to `raw_space`. A function does."""
    if isinstance(policy, BaseAlgorithm):
        return gym.spaces.flatdim(policy.observation_space) != gym.spaces.flatdim(raw_space)
    return not isinstance(policy, Actor | StandalonePolicy)


def _clone_policy(policy: BasePolicy | None) -> BasePolicy:
    """Return an unlinked clone on the CPU. `deepcopy` fails on cached non-leaf tensors."""
    clone = create_snapshot(policy)()
    assert clone is not None
    unlink(clone)
    return clone.to("cpu")


def _read_observation(observation: Observation, space: Space) -> Observation:
    """Return `observation` as a batch of size 1 in `space.dtype`, or None for a bad frame."""
    if observation is None:
        return None
    if isinstance(space, gym.spaces.Dict):
        if not isinstance(observation, Mapping) or not observation.keys() >= space.keys():
            actual = list(observation) if isinstance(observation, Mapping) else type(observation)
            raise ValueError(f"observation must be a dict with keys {list(space)}, got {actual}.")
        batch = {key: _read_observation(observation[key], member) for key, member in space.items()}
        return None if any(values is None for values in batch.values()) else batch
    if isinstance(observation, tuple) and isinstance(observation[-1], Mapping):
        raise ValueError(
            "Got an (observation, info) tuple from reset(). Pass only the observation."
        )
    if isinstance(observation, Mapping):
        raise ValueError(f"observation is a dict, expected an element of {space}.")
    values = np.asarray(observation)
    if values.shape != space.shape:
        raise ValueError(
            f"observation has shape {values.shape}, expected {space.shape}. Pass one unbatched "
            "observation from the env, without effectwrap's wrappers or VecEnv wrappers."
        )
    is_valid = values.dtype.kind in "iub" or is_valid_frame(values.astype(float))
    return values.astype(space.dtype)[None] if is_valid else None
