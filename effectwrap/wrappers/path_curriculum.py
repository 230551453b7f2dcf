"""The wrapper that starts episodes along a search's best paths, and what its vector forms share."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from effectwrap.checkpoint.snapshots import deserialize
from effectwrap.config.fields import as_dict, build_dataclass
from effectwrap.core.component import Component, StateDict
from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Array, Env, Info, Layer, Observation, Step
from effectwrap.exploration.paths.follower import (
    RESTARTED,
    RESTARTED_EPISODE,
    PathFollower,
    PathSettings,
)
from effectwrap.wrappers.adapter import EnvAdapter
from effectwrap.wrappers.base import BaseWrapper, SettingsSource
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.monitors import MONITORS, bypass_monitors
from effectwrap.wrappers.stack.snapshots import Snapshots, build_feature_layout, validate_env
from effectwrap.wrappers.stack.traversal import (
    get_base_env,
    get_children,
    get_component_names,
    get_components,
    iter_layers,
    visit,
)

if TYPE_CHECKING:
    from effectwrap.search import StateArchive

_POOLING_INTERVAL = 64  # steps; each exchange is a round trip to every worker


class PathCurriculum(EnvAdapter):
    """Starts training episodes along an archive's best path, and rewards progress along it.

    Each step's info has `is_restarted`, `waypoint`, `extrinsic_reward` and `total_reward`. Monitors
    record only episodes from the true start, and in "eval" mode this wrapper changes nothing.

    Args:
        env: A single env like the one that was searched. Put other wrappers outside this one.
        archive: The result of `search_states`.
        settings: A `PathSettings`, or a dict of its fields.
        **keywords: Single fields, which override those of `settings`.

    Raises:
        TypeError: The env is of another kind. The message names the wrapper to use.
        ValueError: The archive has no path, or is of another env.

    Examples:
        >>> from effectwrap import make, search_states
        >>> archive = search_states("FrozenLake-v1", 2000, progress=False)
        >>> env = PathCurriculum(make("FrozenLake-v1"), archive)
        >>> env.reset(seed=0)[1]["is_restarted"]
        False
    """

    component_class = PathFollower
    settings_class = PathSettings
    component: PathFollower

    def __init__(
        self, env: Env, archive: "StateArchive", settings: SettingsSource = None, **keywords: Any
    ) -> None:
        _validate_archive(archive)
        self._paths, self._description = archive.best_paths, archive.description
        self._allow_pickle = archive.search.holds_pickles
        values = as_dict(build_dataclass(PathSettings, settings, **keywords))
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, archive=archive, **values)
        super().__init__(env, values)
        self._snapshots = Snapshots(env)
        self._archive_snapshots = Snapshots(env, allow_pickle=self._allow_pickle)
        self._undo_restart: Callable[[], None] | None = None
        self._monitors = [layer for layer in iter_layers(env) if isinstance(layer, MONITORS)]

    def attach(self, outer_layers: Sequence[Layer]) -> None:
        if any(isinstance(layer, InterventionCurriculum) for layer in outer_layers):
            raise ValueError(
                "A restart would overwrite the variables that an outer InterventionCurriculum "
                "has set. Put it inside PathCurriculum."
            )
        super().attach(outer_layers)

    def _build_component(self, env: Layer, settings: Any) -> PathFollower:
        for component in get_components(env):
            if component.is_learner:
                raise ValueError(
                    f"The inner {component.title} would not see a restart. Put PathCurriculum "
                    f"inside it: {component.title}(PathCurriculum(env, archive))."
                )
        assert isinstance(env, gym.Env)
        validate_env(env, self._description)
        layout = build_feature_layout(env, self._description["channels"])
        return PathFollower(self._paths, layout, settings)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Observation, Info]:
        if self._undo_restart:  # a snapshot also has the searched env's settings, such as limits
            self._undo_restart()
            self._undo_restart = None
        observation, info = super()._reset(seed, options)
        if waypoint := self.component.begin_episode(seed):
            own_snapshot, contents = self._snapshots.capture(), zlib.decompress(waypoint)
            snapshot, observation, info = deserialize(contents, allow_pickle=self._allow_pickle)
            self._archive_snapshots.restore(snapshot, keep_generators=True)
            self._undo_restart = self._snapshots.prepare_undo(own_snapshot)
        self.component.lives = info.get("lives", 0)
        return observation, {**info, **self.component.get_info(0)}

    def _step(self, action: Action) -> Step:
        follower = self.component
        with bypass_monitors(self._monitors) if follower.is_restarted else nullcontext():
            observation, reward, terminated, truncated, info = super()._step(action)
        if follower.is_restarted:
            terminated = terminated or follower.has_lost_life
            truncated = truncated or follower.idle_steps >= follower.settings.timeout
            info.pop("is_success", None)  # SB3 would log it
        if (terminated or truncated) and (record := follower.end_episode()) and info[RESTARTED]:
            info[RESTARTED_EPISODE] = record
        return observation, reward, terminated, truncated, info


class PathPool(Component):
    """Averages the failure rates of the sub-envs' curricula, which hold all persistent state."""

    name, title, is_optional = "path_pool", "PathCurriculum", True
    _step_count = 0

    def after_step(self, inner_env: Layer, outcome: StepOutcome) -> None:
        self._step_count += self.is_learning
        if self.is_learning and self._step_count % _POOLING_INTERVAL == 0:
            rates = visit(inner_env, attrgetter("failure_rates"), kind=PathFollower)
            visit(inner_env, _set_failure_rates, np.mean(rates, 0), kind=PathFollower)

    def get_metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> StateDict:
        return StateDict({}, {})

    def load_state_dict(self, state: StateDict) -> None:
        pass


class PathPoolMixin(BaseWrapper):
    """The vector forms of `PathCurriculum`. A restart happens in a sub-env, so each has its own."""

    component_class = PathPool
    settings_class = PathSettings

    def __init__(
        self, env: Any, archive: "StateArchive", settings: SettingsSource = None, **keywords: Any
    ) -> None:
        _validate_archive(archive)
        self._pending = archive, build_dataclass(PathSettings, settings, **keywords)
        super().__init__(env)  # type: ignore[call-arg]

    def _initialize(self, env: Any, api: type, settings: SettingsSource, keywords: Any) -> None:
        super()._initialize(env, api, vars(self)["_pending"][1], keywords)

    def _build_component(self, env: Layer, settings: Any) -> PathPool:
        archive, base = vars(self).pop("_pending")[0], get_base_env(env)
        if PathFollower.name not in get_component_names(env):
            if not get_children(base):
                raise ValueError(
                    f"The sub-envs of a {type(base).__name__} are out of reach, so each needs a "
                    "PathCurriculum of its own. Build each as PathCurriculum(env, archive)."
                )
            seeds = np.random.SeedSequence(settings.seed).generate_state(len(base.envs)).tolist()
            base.envs[:] = [
                PathCurriculum(sub_env, archive, settings, seed=seed)
                for sub_env, seed in zip(base.envs, seeds, strict=True)
            ]
        elif settings != PathSettings():
            raise ValueError("Each sub-env has a PathCurriculum. Pass the settings to those.")
        return PathPool()


def _set_failure_rates(follower: PathFollower, rates: Array) -> None:
    follower.failure_rates[:] = rates


def _validate_archive(archive: Any) -> None:
    if not hasattr(archive, "best_paths"):
        raise TypeError(
            f"archive must be a StateArchive, not {archive!r}. Call search_states, or "
            "StateArchive.load."
        )
    if not archive.best_paths:
        raise ValueError(
            f"The archive has no path to a reward after {archive.steps:,} steps. Continue with "
            "search_states(env, steps, resume=archive)."
        )
