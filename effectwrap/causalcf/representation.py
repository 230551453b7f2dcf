"""The causal representation of each env's episode, updated at constant cost per step."""

import hashlib
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from effectwrap.causalcf.encoders.base import EncoderOptions
from effectwrap.causalcf.episode_state import EpisodeState
from effectwrap.causalcf.estimator import ARRAY_PREFIX, VariableEstimator
from effectwrap.causalcf.history import Steps
from effectwrap.causalcf.learner import CFLearner
from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.causalcf.slots import SlotAdapter
from effectwrap.config.parsing import Integer
from effectwrap.core.component import StateDict
from effectwrap.core.online_learner import OnlineLearner
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Action, Array, Indices, Observation, Space
from effectwrap.spaces.layout import OBSERVATION_KEY, REPRESENTATION_KEY
from effectwrap.spaces.parts import Wrapping
from effectwrap.training.numpy_backend import Values, copy_to_numpy

_OPTION_KEYS = "direct", "history", "robust", "annealing"  # the stored names of `EncoderOptions`


def compute_identity(state: StateDict) -> str | None:
    """Return a digest of the arrays that determine the output, or None before any update."""
    return _hash_arrays(state.arrays) if state.description["updates"] else None


def _hash_arrays(arrays: dict[str, Array]) -> str:
    digest, ignored_prefixes = hashlib.sha256(), ["network.", "optimiser.", ARRAY_PREFIX]
    if not (arrays.get("readout.products") or arrays.get("readout.drift")):
        ignored_prefixes.append("readout.")  # the readout is then the identity map
    for name in sorted(arrays):
        if not name.startswith(tuple(ignored_prefixes)):
            digest.update(arrays[name].tobytes())
    return digest.hexdigest()[:16]


class Representation(OnlineLearner):
    """Infers the representation, and appends it to observations."""

    name = "causalcf"
    title = "CausalRepWrapper"
    modifies_observations = reads_applied_actions = True
    architecture = ("width", "size", "slots", "mode", "context")
    learner: CFLearner
    settings: RepresentationSettings

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        wrapping: Wrapping,
        num_envs: int,
        settings: RepresentationSettings,
    ) -> None:
        super().__init__(observation_space, action_space, wrapping, num_envs, settings)
        self.is_flat = (
            isinstance(observation_space, spaces.Box)
            and len(observation_space.shape) == 1
            and observation_space.dtype.kind == "f"
        )
        self.observation_space: Space = self._extend_space(observation_space)
        adapter = SlotAdapter(self.layout, settings.slots)
        self.learner = CFLearner(adapter, self.action_encoder.size, num_envs, settings)
        self.episode_state = (
            EpisodeState(self.learner, num_envs) if settings.mode == "episode" else None
        )
        self._constant = np.zeros((num_envs, settings.size), np.float32)
        self.estimator: VariableEstimator | None = None
        self._identity_cache: tuple[int, str | None] = 0, None
        self.initial_identity: str | None = None
        """The identity of the file in the setting `checkpoint`."""
        self.outer_transforms: dict[str, bool] = {}
        """Outer single-env wrappers that may transform observations or actions; True if certain."""

    @property
    def identity(self) -> str | None:
        """As `compute_identity`."""
        if self._identity_cache[0] != (updates := self.learner.updates):
            identity = _hash_arrays(self.learner.get_arrays()) if updates else None
            self._identity_cache = updates, identity
        return self._identity_cache[1]

    @property
    def is_replaceable(self) -> bool:
        """Whether replacing the state loses nothing that the user trained or loaded."""
        is_initial = self.identity in (None, self.initial_identity)
        return is_initial or self.source in ("agent", "controller")

    @property
    def is_learning(self) -> bool:
        # A policy depends on its representation, so steps by anyone else must not update it.
        is_locked = self.source == "controller" or (self.source == "agent" and self.mode != "train")
        return super().is_learning and not is_locked

    @property
    def affects_observations(self) -> bool:
        """Whether the latest observations depend on the learned state."""
        return not (self.episode_state and self.episode_state.is_initial)

    def state_dict(self) -> StateDict:
        state = super().state_dict()
        options = dict(zip(_OPTION_KEYS, self.learner.options, strict=True))
        extra = self.estimator.state_dict() if self.estimator else StateDict({}, {})
        description = state.description | options | extra.description
        return StateDict(description, state.arrays | extra.arrays)

    def validate_state(self, state: StateDict) -> None:
        self.validate_architecture(state)
        resized = copy(self)
        resized.learner = copy(self.learner)
        resized._resize_network(state)
        OnlineLearner.validate_state(resized, state)
        self._read_estimator(state)

    def load_state_dict(self, state: StateDict) -> None:
        previous_identity = self.identity
        self._resize_network(state)
        super().load_state_dict(state)
        self.estimator = self._read_estimator(state)
        self._identity_cache = self.learner.updates, compute_identity(state)
        if self.identity != previous_identity:  # evidence is specific to one network
            self._reset_episode_state(np.arange(self.num_envs))

    def transform_observations(self, observations: Observation, envs: Indices | int) -> Observation:
        if not self.episode_state:
            values = self._constant[envs].copy()
        elif isinstance(envs, int):
            values = self.episode_state.compute_representation(np.array([envs]))[0]
        else:
            values = self.episode_state.compute_representation(envs)
        return self.append_values(observations, values)

    def append_values(self, observations: Observation, values: Values) -> Observation:
        """Return `observations` with the representation's `values`, as arrays or tensors."""
        if self.is_flat and isinstance(values, np.ndarray):
            return np.concatenate([observations, values], -1, dtype=self.observation_space.dtype)
        if self.is_flat:
            return torch.cat([observations, values], -1)
        if not isinstance(self.layout.space, spaces.Dict):
            observations = {OBSERVATION_KEY: observations}
        return {REPRESENTATION_KEY: values, **observations}

    def extract_features(self, env: int, observation: Observation = None) -> Array:
        """Return CF_model's input for `observation`, or else for this env's latest observation."""
        if observation is None:
            frames = [latest[env : env + 1] for latest in self._latest_frames]
        else:
            if self.is_flat and np.shape(observation) == self.observation_space.shape:
                observation = observation[: -self.settings.size]
            frames = self.read_list([observation])
        features: Array = self.learner.adapter.extract_features(frames)[0]
        return features

    def predict(
        self, env: int, actions: Sequence[Action], observation: Observation = None
    ) -> Array:
        """Forecast the (steps, features) that follow from `actions`, under this env's dynamics."""
        env = Integer(0, self.num_envs - 1)("env", env)
        if not self._is_started[env] or not len(actions):
            raise ValueError("predict needs an episode in progress, and at least one action.")
        self._require_updates()
        start = self.extract_features(env, observation)[None, None]
        encoded_actions = self.action_encoder.encode(actions)[:, None]
        past, causes = (
            Steps(start, encoded_actions[:1], start, np.ones((1, 1), bool)),
            self._constant,
        )
        if state := self.episode_state:  # the history applies only if it leads to `start`
            pairs = zip(state.get_steps(np.array([env])), past, strict=True)
            past, causes = Steps(*map(np.concatenate, pairs)), state.causes
        return self.learner.roll_out(past, encoded_actions, causes[[env]])[:, 0]

    @property
    def can_estimate(self) -> bool:
        """Whether there is an estimator, which was fitted to the present weights."""
        return self.estimator is not None and self.estimator.identity == self.identity

    def estimate_variables(self, env: int) -> dict[str, tuple[Any, Any]]:
        """Return each variable's mean and standard deviation in this env's episode."""
        evidence = self.get_episode_state().evidence[[Integer(0, self.num_envs - 1)("env", env)]]
        if not (self.estimator and self.can_estimate):
            problem = (
                "has trained since its estimator was fitted"
                if self.estimator
                else "has no estimator"
            )
            raise RuntimeError(
                f"This representation {problem}. Call effectwrap.fit_estimator(model_or_env, task) "
                "after training, and before you create a StandalonePolicy."
            )
        inputs = self.learner.inference_model.describe_posterior(evidence)
        estimates = self.estimator.estimate(inputs, copy_to_numpy).items()
        return {name: tuple(x[0] if x.ndim > 2 else x[0].tolist()) for name, x in estimates}

    def get_anomaly_score(self, env: int) -> float:
        """Return how badly this env's latest steps fit the model."""
        state, envs = (
            self.get_episode_state(),
            np.array([Integer(0, self.num_envs - 1)("env", env)]),
        )
        self._require_updates()
        model = self.learner.inference_model
        return float(model.compute_anomaly_scores(state.evidence[envs], state.get_steps(envs))[0])

    def get_episode_state(self) -> EpisodeState:
        """Return `episode_state`, or raise `ValueError` if there is none."""
        if self.episode_state is None:
            raise ValueError(
                "A constant representation infers nothing about an episode. Train with "
                "mode='episode'."
            )
        return self.episode_state

    def create_blank_evidence(self) -> Array:
        """Return the evidence of one episode before its first step."""
        return np.zeros((1, self.learner.inference_model.encoder.evidence_size), np.float32)

    def describe_architecture(self) -> dict[str, str]:
        architecture, adapter = super().describe_architecture(), self.learner.adapter
        if adapter.is_homogeneous:
            architecture["observations"] = f"objects of {adapter.index.shape[1]} features"
        return architecture

    def _require_updates(self) -> None:
        if not self.learner.updates:
            raise RuntimeError(f"This {self.title} has learned nothing yet. Train or load it.")

    def _read_estimator(self, state: StateDict) -> VariableEstimator | None:
        if not self.episode_state:
            return None
        inputs = self.learner.inference_model.describe_posterior(self.create_blank_evidence())
        return VariableEstimator.read(state, inputs.shape[1])

    def _resize_network(self, state: StateDict) -> None:
        options = EncoderOptions(*(state.description[key] for key in _OPTION_KEYS))
        if options != self.learner.options:
            self.learner.reinitialize_network(0, options)

    def _reset_episode_state(self, envs: Indices) -> None:
        if self.episode_state:
            self.episode_state.reset(envs)
        self._constant[envs] = self.learner.mean_representation
        self._skip_scoring(envs)

    def _skip_scoring(self, envs: Indices) -> None:
        # Evidence is summed over independent steps, so only the next step's start must move.
        if self.episode_state and len(envs):
            frames = [latest.take(envs, 0) for latest in self._latest_frames]
            self.episode_state.features[envs] = self.learner.adapter.extract_features(frames)

    def _score_transitions(self, transitions: Transitions) -> None:
        if self.episode_state:
            features = self.learner.adapter.extract_features(transitions.after)
            self.episode_state.update(transitions.envs, transitions.actions, features)

    def _extend_space(self, space: Space) -> Space:
        ones = np.ones(self.settings.size, np.float32)
        if self.is_flat:
            assert isinstance(space, spaces.Box)
            low = np.concatenate([space.low, -ones], dtype=space.dtype)
            high = np.concatenate([space.high, ones], dtype=space.dtype)
            return spaces.Box(low, high, dtype=space.dtype.type)
        subspaces = space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION_KEY: space}
        if REPRESENTATION_KEY in subspaces:
            raise ValueError(
                f"The observation already has the key {REPRESENTATION_KEY!r}. Rename it, or use "
                "CausalRepWrapper only once."
            )
        return spaces.Dict({REPRESENTATION_KEY: spaces.Box(-ones, ones), **subspaces})
