"""Fits the causal representation to logged episodes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.causalcf.representation import Representation
from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.config.fields import build_dataclass, expand_keywords
from effectwrap.config.parsing import Integer
from effectwrap.core.types import Array, Observation, Space
from effectwrap.spaces.parts import Wrapping, map_arrays
from effectwrap.training.replay import compute_replay_bytes
from effectwrap.wrappers.stack.persistence import load_state_dicts


def fit_representation(
    episodes: Iterable[Any],
    observation_space: Space | None = None,
    action_space: Space | None = None,
    updates: int = 2000,
    settings: RepresentationSettings | Mapping[str, Any] | None = None,
    *,
    progress: bool = True,
    **keywords: Any,
) -> Representation:
    """Train the representation on logs. Pass the result to `effectwrap.save` or `effectwrap.load`.

    Args:
        episodes: A Minari dataset; or for each episode a pair of `observations` and `actions`, or
            a dict or object with those. Time is the first axis, and `actions[t]` was applied after
            `observations[t]`. A step with a value that is not finite is left out.
        observation_space: That of the env which the wrapper will get. A Minari dataset has its own.
        action_space: Likewise. Its bounds scale the actions.
        updates: How many gradient steps to take.
        settings: A `RepresentationSettings`, or a dict of its fields.
        **keywords: Single fields, which override those of `settings`.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: A space is missing, or an episode does not fit the spaces.

    Examples:
        >>> from effectwrap import CausalRepWrapper, load, make
        >>> env, logs = make("Pendulum-v1"), [(np.random.rand(51, 3), np.random.rand(50, 1))]
        >>> spaces = env.observation_space, env.action_space
        >>> fitted = fit_representation(logs, *spaces, updates=5, progress=False)
        >>> load(CausalRepWrapper(env), fitted)
    """
    updates = Integer(1)("updates", updates)
    settings = build_dataclass(RepresentationSettings, settings, **keywords)
    given: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
    for name, space in given.items():
        given[name] = space = getattr(episodes, name, None) if space is None else space
        if not isinstance(space, spaces.Space):
            raise ValueError(f"{name} must be a Gymnasium space, not {space!r}. Pass env.{name}.")
    build_model = partial(Representation, given["observation_space"], given["action_space"])
    model = build_model(Wrapping(), 1, settings)
    if settings.checkpoint is not None:
        load_state_dicts(model, read_checkpoint(settings.checkpoint))
    sequences = [each for item in enumerate(episodes) for each in _read_episode(model, *item)]
    if not sequences:
        raise ValueError("episodes has no step between two finite observations. Pass longer logs.")
    rows = sum(len(features) for features, _ in sequences)
    replay_bytes = compute_replay_bytes(model.learner.replay_fields, rows, 1)
    trainer = build_model(Wrapping(), 1, replace(settings, replay_bytes=replay_bytes))
    trainer.load_state_dict(model.state_dict())
    for features, actions in sequences:
        actions = np.pad(actions, [(1, 0), (0, 0)])  # a row has the action that led to it
        trainer.learner.replay.append_sequence({"features": features, "action": actions})
    trainer.learner.transitions += rows - len(sequences)
    trainer.learner.fit(updates, "Fitting the representation" if progress else None)
    model.load_state_dict(trainer.state_dict())  # excludes the large replay buffer
    model.learner.losses = trainer.learner.losses
    return model


def _read_episode(model: Representation, index: int, episode: Any) -> Iterator[tuple[Array, Array]]:
    """Yield the features and encoded actions of each stretch of finite steps."""
    observations, actions = _unpack_episode(index, episode)
    finite_rows: list[Array] = []
    map_arrays(lambda _, values: finite_rows.append(_find_finite_rows(values)), observations)
    lengths = sorted({len(each) for each in finite_rows})
    if len(lengths) != 1 or lengths[0] - len(actions) not in (0, 1):
        raise ValueError(
            f"Episode {index} has {lengths} observations and {len(actions)} actions. Pass as many "
            "observations as actions, or one more."
        )
    is_finite = np.all(finite_rows, 0)
    is_valid = is_finite[:-1] & is_finite[1:] & _find_finite_rows(actions)[: lengths[0] - 1]
    for start, end in np.flatnonzero(np.diff(is_valid, prepend=0, append=0)).reshape(-1, 2):
        rows = slice(start, end + 1)
        frames = model.layout.read(map_arrays(partial(_select_rows, rows), observations))
        features = model.learner.adapter.extract_features(frames)
        yield features, model.action_encoder.encode(actions[start:end])


def _unpack_episode(index: int, episode: Any) -> tuple[Observation, Array]:
    try:
        if isinstance(episode, Mapping):
            episode = episode["observations"], episode["actions"]
        elif hasattr(episode, "observations"):
            episode = episode.observations, episode.actions
        observations, actions = episode
        if isinstance(observations, list) and isinstance(observations[0], Mapping):
            observations = {key: [each[key] for each in observations] for key in observations[0]}
        return map_arrays(lambda _, values: np.asarray(values), observations), np.asarray(actions)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"Episode {index} must be a pair of arrays, (observations, actions), or have those "
            f"keys or attributes ({error!r}). Pass a single episode in a list."
        ) from None


def _select_rows(rows: slice, _key: str, values: Array) -> Array:
    return values[rows]


def _find_finite_rows(values: Array) -> Array:
    if values.dtype.kind != "f":
        return np.ones(len(values), bool)
    is_finite: Array = np.isfinite(values).all(tuple(range(1, values.ndim)))
    return is_finite


vars(fit_representation)["__signature__"] = expand_keywords(
    fit_representation, RepresentationSettings
)
