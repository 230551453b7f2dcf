"""The exploration bonus: the novelty of what the agent controlled, added to the task's reward."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.cen.downscaling import Downscaler, compute_downscale_factors
from effectwrap.cen.explanation import CenExplainer
from effectwrap.cen.learner import CenLearner
from effectwrap.config.parsing import Number, format_suggestion
from effectwrap.core.component import AgentInfo, StateDict
from effectwrap.core.online_learner import build_layout
from effectwrap.core.transitions import StepOutcome, Transitions
from effectwrap.core.types import Array, Frames, Indices, Space
from effectwrap.exploration.images import render_blame, render_coverage
from effectwrap.exploration.protocols import BlamedStep
from effectwrap.exploration.rewards import DEFAULT_SCALE, RewardNormalizer
from effectwrap.exploration.scorer import NoveltyScorer, uses_network
from effectwrap.exploration.settings import BonusSettings
from effectwrap.exploration.windows import MEAN_WINDOW, STEP_WINDOW
from effectwrap.spaces.parts import Wrapping
from effectwrap.training.statistics import RunningMean

INTRINSIC = "intrinsic_reward"
# A camera's views never run out, and turning on the spot earns as much as travelling. So its bonus
# is scaled by the chance that this many episodes all fail, and yields to a goal that chance finds.
_CAMERA_DECAY_POWER = 32


class Bonus(CenExplainer):
    """Scores each transition in `on_transition`, and adds its bonus in `transform_rewards`."""

    name = "cen"
    title = "ControlledEffectBonus"
    modifies_rewards = True
    architecture = ("width",)
    settings: BonusSettings

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        wrapping: Wrapping,
        num_envs: int,
        settings: BonusSettings,
    ) -> None:
        excluded_keys = _find_excluded_keys(observation_space, settings.keys)
        super().__init__(
            observation_space, action_space, wrapping, num_envs, settings, excluded_keys
        )
        self._wrapping = wrapping
        self.downscaler = Downscaler(self.layout, [1] * len(self.layout.parts))
        self._build_pipeline(compute_downscale_factors(self.layout, settings.image_values))
        self.values, self._novelties, self._relative_novelties = np.zeros((3, num_envs))
        self._mean_novelty = RunningMean()
        self._recent_sums = [0.0] * 4
        """Decayed sums for the log: of steps, novelty, changed elements and blamed elements."""
        self.normalizer = RewardNormalizer(num_envs)
        self._fallback_scale: float | None = None
        """Replaces a `scale` of None where the task's reward must stay as it is."""
        self._actions = np.zeros((num_envs, self.action_encoder.size), np.float32)

    def _build_pipeline(self, factors: list[int]) -> None:
        """Build all that depends on the size of the frames."""
        settings, num_envs = self.settings, self.num_envs
        previous, self.downscaler = self.downscaler, Downscaler(self.layout, factors)
        latest = zip(previous.upscale(self._latest_frames), self.layout.parts, strict=True)
        self._latest_frames = self.downscaler.downscale(
            [x.astype(part.dtype) for x, part in latest]
        )
        self.learner = CenLearner(
            self.downscaler.layout, self.action_encoder, num_envs, settings, uses_network(settings)
        )
        self.scorer = NoveltyScorer(self.learner, num_envs, settings)
        self._logged_step: tuple[BlamedStep, int] | None = None
        self._masks = np.zeros((2, num_envs, self.scorer.element_count * settings.record), bool)
        """What was blamed in each env's latest step, and what was blamed on an earlier action."""

    @property
    def normalizes_rewards(self) -> bool:
        """Whether the task's reward is converted to the standard form."""
        return self.settings.scale is None and self._fallback_scale is None

    @property
    def scale(self) -> float:
        """The current bonus of a step with average novelty."""
        if callable(scale := self.settings.scale):
            return float(Number(0)("The result of scale", scale(self.learner.transitions)))
        if (scale := self._fallback_scale if scale is None else scale) is not None:
            return scale
        power = _CAMERA_DECAY_POWER if self.scorer.elements.has_continuous_tone() else 1
        return self.normalizer.compute_scale(power if self.settings.task_weight else 0)

    def get_setting(self, name: str) -> Any:
        return self.scale if name == "scale" else super().get_setting(name)

    def on_training_start(self, agent: AgentInfo) -> None:
        if self.mode != "eval":
            self.normalizer.set_agent(agent.gamma, agent.maximizes_entropy)
        if agent.relabels_rewards and self._fallback_scale is None:
            self._fallback_scale = DEFAULT_SCALE

    def transform_rewards(self, outcome: StepOutcome) -> Array:
        rewards = np.asarray(outcome.rewards, np.float64)
        if self.mode == "eval":
            self.values = np.zeros(self.num_envs)
            return rewards
        self.values = (scale := self.scale) * self._relative_novelties
        if self.normalizes_rewards:
            self.normalizer.set_agent(self.settings.gamma)
            rewards = self.normalizer.normalize(outcome, self._actions, learn=self.is_learning)
        rewards = self.settings.task_weight * rewards
        if self.normalizes_rewards and np.count_nonzero(terminated := outcome.terminated):
            final_values = self.normalizer.compute_final_bonuses(rewards, self.values, scale)
            self.values = np.where(terminated, final_values, self.values)
        total_rewards: Array = rewards + self.values
        return total_rewards

    def clear_counts(self) -> None:
        """Keep CEN and the blame statistics, and reset the novelty and the reward statistics."""
        self.scorer.reset_novelty()
        self.normalizer.reset()
        self._mean_novelty, self._fallback_scale = RunningMean(), None
        self._restart_episodes()

    def get_blame_masks(self, envs: int | slice) -> list[Frames]:
        """With the setting `record`, return the latest step's blame and its delayed part."""
        return [self.downscaler.upscale(self._split_elements(masks[envs])) for masks in self._masks]

    def get_info(self, envs: int | slice) -> dict[str, Any]:
        convert, write = (float, self.layout.write)
        if isinstance(envs, slice):
            convert, write = np.array, self.layout.write_batch  # type: ignore[assignment]
        info: dict[str, Any] = {INTRINSIC: convert(self.values[envs])}
        if self.settings.record:
            info["novelty"] = convert(self._novelties[envs])
            info["blame"], info["delayed_blame"] = map(write, self.get_blame_masks(envs))
        return info

    def get_metrics(self) -> dict[str, float]:
        step_count, novelty, changed_count, blamed_count = self._recent_sums
        metrics = super().get_metrics() | {
            "novelty": novelty / (step_count or 1),
            "scale": self.scale,
        }
        if changed_count:
            metrics["blamed_share"] = blamed_count / changed_count
            metrics["judged_share"] = float(self.settings.blame == "cen")
        if self.normalizes_rewards:
            metrics["reward_unit"] = self.normalizer.unit
        return metrics | {"coverage": self.scorer.coverage.estimate_state_count()}

    def render_images(self) -> dict[str, Array]:
        part = self.downscaler.layout.first_image_index
        if part is None or self._logged_step is None:
            return {}
        step, row = self._logged_step
        in_row, masks = step.changes["row"] == row, np.zeros((3, self.scorer.element_count), bool)
        values = in_row[in_row], step.blame.caused[in_row], step.blame.delayed[in_row]
        masks[:, step.changes["element"][in_row]] = values
        frame, visits = step.transitions.after[part][row, -1], self.scorer.coverage.visits
        return {
            "blame": render_blame(frame, self._split_elements(masks)[part]),
            "coverage": render_coverage(frame, self._split_elements(visits)[part]),
        }

    def describe_architecture(self) -> dict[str, str]:
        # The blame statistics exist only with CEN's blame, whatever replaces it.
        blame = "cen" if self.settings.blame == "cen" else "none"
        return super().describe_architecture() | {"blame": repr(blame)}

    def state_dict(self) -> StateDict:
        state = super().state_dict()
        state.description.update(
            factors=self.downscaler.factors,
            excluded_keys=self.layout.excluded_keys,
            fallback_scale=self._fallback_scale,
        )
        for prefix, plugin in self.scorer.get_plugins("state_dict").items():
            state.arrays.update({prefix + k: np.array(v) for k, v in plugin.state_dict().items()})
        return state

    def validate_state(self, state: StateDict) -> None:
        (resized := copy(self))._adopt_layout(state)
        CenExplainer.validate_state(resized, resized._fill_novelty(state))

    def load_state_dict(self, state: StateDict) -> None:
        scorer = self.scorer
        self._adopt_layout(state)
        super().load_state_dict(self._fill_novelty(state))
        self._fallback_scale = state.description["fallback_scale"]
        for prefix, plugin in self.scorer.get_plugins("load_state_dict").items():
            names = [name for name in state.arrays if name.startswith(prefix)]
            if names:
                plugin.load_state_dict(
                    {n.removeprefix(prefix): state.arrays[n].copy() for n in names}
                )
        if self.scorer is not scorer:
            self._restart_episodes()

    def _adopt_layout(self, state: StateDict) -> None:
        """Read observations as the checkpoint's network did: with its keys and its resolution."""
        excluded_keys, factors = state.description["excluded_keys"], state.description["factors"]
        if is_changed := self.settings.keys is None and excluded_keys != self.layout.excluded_keys:
            self.set_layout(
                build_layout(self.layout.space, self._wrapping, self.settings, excluded_keys)
            )
            self.downscaler = Downscaler(self.layout, [1] * len(self.layout.parts))
        self.validate_architecture(state)
        if is_changed or factors != self.downscaler.factors:
            self._build_pipeline(factors)

    def _fill_novelty(self, state: StateDict) -> StateDict:
        """Add zeros for the novelty's arrays, if the checkpoint has another kind of novelty."""
        arrays = self._get_novelty_arrays()
        if arrays.keys() & state.arrays.keys():
            return state
        zeros = arrays | self._mean_novelty.get_arrays("novelty") if arrays else {}
        return replace(state, arrays=state.arrays | {k: np.zeros_like(v) for k, v in zeros.items()})

    def _get_novelty_arrays(self) -> dict[str, Array]:
        is_tabular = self.settings.novelty in ("counts", "latent")
        return dict(self.scorer.novelty.get_arrays()) if is_tabular else {}

    def _get_extra_arrays(self) -> dict[str, Array]:
        statistics = self._mean_novelty.get_arrays("novelty") | self.normalizer.get_arrays()
        return self.scorer.get_arrays() | self._get_novelty_arrays() | statistics

    def _split_elements(self, values: Array) -> Frames:
        """Reshape (..., elements) values to each part's downscaled frames."""
        parts, starts = self.downscaler.layout.parts, self.scorer.elements.starts
        pieces = zip(np.split(values, starts[1:-1], -1), parts, strict=True)
        return [piece.reshape(*values.shape[:-1], *part.shape) for piece, part in pieces]

    def _require_network(self) -> None:
        if not uses_network(self.settings):
            raise RuntimeError(
                f"With blame={self.settings.blame!r} there is no network to query. Pass "
                "record=True for the masks."
            )
        super()._require_network()

    def _require_training_if_frozen(self) -> None:
        has_counts = not uses_network(self.settings) and self.learner.transitions
        if self.mode != "eval" and not has_counts:
            super()._require_training_if_frozen()

    def _restart_episodes(self) -> None:
        if self._is_started.any():
            self._reset_episode_state(np.flatnonzero(self._is_started))

    def _reset_episode_state(self, envs: Indices) -> None:
        frames = [latest[envs, -1] for latest in self._latest_frames]
        self.scorer.start_episodes(envs, frames, learn=self.is_learning)

    def _skip_scoring(self, envs: Indices) -> None:
        self._relative_novelties[envs] = self._novelties[envs] = self._masks[:, envs] = 0

    def _score_transitions(self, transitions: Transitions) -> None:
        envs, learn = transitions.envs, self.is_learning
        if self.mode == "eval" and not self.settings.record:
            self._skip_scoring(envs)
            return
        if learn:
            self.learner.measure_noise(transitions)
        step, novelty = self.scorer.score(transitions, learn=learn)
        if learn:
            self._update_statistics(step, novelty)
        self._actions[envs] = transitions.actions
        relative_novelty = novelty / (self._mean_novelty.mean.item() or 1)
        self._relative_novelties[envs] = np.minimum(relative_novelty, self.settings.max_bonus)
        if self.settings.record:
            self._novelties[envs], self._masks[:, envs] = novelty, False
            rows, elements = step.changes["row"], step.changes["element"]
            self._masks[:, envs[rows], elements] = step.blame.caused, step.blame.delayed

    def _update_statistics(self, step: BlamedStep, novelty: Array) -> None:
        total = sum(novelty.tolist())
        # The mean is over the last tenth of a short run.
        self._mean_novelty.window_size = min(100 + self.learner.transitions / 10, MEAN_WINDOW)
        self._mean_novelty.update(total, len(novelty))
        sums = len(novelty), total, len(step.changes), np.count_nonzero(step.blame.caused)
        decay = (1 - 1 / STEP_WINDOW) ** len(novelty)
        self._recent_sums = [decay * a + b for a, b in zip(self._recent_sums, sums, strict=True)]
        if self._logged_step is None or total:
            self._logged_step = step, int(novelty.argmax())


def _find_excluded_keys(space: Space, keys: tuple[str, ...] | None) -> list[str]:
    available = list(space.spaces) if isinstance(space, spaces.Dict) else []
    for key in keys or ():
        if key not in available:
            hint = format_suggestion(key, available) if available else "It is not a Dict."
            raise ValueError(f"keys has {key!r}, which the observation space lacks. {hint}")
    return [key for key in available if (key not in keys if keys else key == "desired_goal")]
