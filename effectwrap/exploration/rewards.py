"""Converts a task's rewards to a standard form, by transforms that keep the optimal policy.

    standard = (reward - baseline * (1 + terminated * gamma / (1 - gamma))) / unit

The baseline is potential-based shaping with a constant potential. The statistics are equivariant,
so scaling all rewards, or shifting that potential, leaves the result unchanged. The exception is
a shift across zero, which decides whether rewards count as control costs or as pay for survival.
"""

import numpy as np

from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Array, Mask
from effectwrap.training.jit import jit

DEFAULT_SCALE = 0.003
"""The bonus for average novelty, in standard units. At gamma = 0.99 it is worth 0.3 goals."""
_BLOCK_SIZE = 1024  # transitions from which the baseline is fitted, and in each block of peaks
_WINDOW_SIZE = 64  # blocks from which the unit is read, and episodes in the success rate
_OUTLIER_COUNT = 2  # the most peaks in the window that are ignored
_DEATHS_PER_GOAL = 10  # assumed until there is a gain, so that avoiding death is not the whole task
_CONTROL_COST_UNIT = 30 / DEFAULT_SCALE  # the bonus is then 30 times the control cost's range

STATE = np.dtype(
    [
        ("baseline", "f8"),
        ("control_cost", "f8"),  # its interquartile range, if it is the only varying reward
        ("is_dense", "f8"),
        ("is_fitted", "f8"),  # whether the three fields above are final
        ("step_count", "f8"),
        ("episode_count", "f8"),
        ("success_count", "f8"),  # the sum of episodes' last standard rewards, each in [0, 1]
        ("success_rate", "f8"),  # their mean over recent episodes
        ("gamma", "f8"),
        ("maximizes_entropy", "f8"),
    ]
)


class RewardNormalizer:
    """Estimates the baseline from the first rewards, and the unit from the largest recent ones."""

    def __init__(self, num_envs: int) -> None:
        self._state = np.zeros(1, STATE)
        self._peaks = np.zeros((2, _WINDOW_SIZE))
        """The largest gain, and the largest loss, of recent blocks that had one; newest first."""
        self._sample = np.full((max(_BLOCK_SIZE // num_envs, 16), num_envs, 3), np.nan)
        self._sample_count = 0
        self._record["gamma"] = 0.99

    def reset(self) -> None:
        """Discard the statistics of the task."""
        self._state.view(float)[:-2] = self._peaks[:] = self._sample_count = 0

    @property
    def _record(self) -> np.void:
        record: np.void = self._state[0]
        return record

    @property
    def gamma(self) -> float:
        """The agent's discount factor."""
        return float(self._record["gamma"])

    def set_agent(self, gamma: float | None, maximizes_entropy: bool | None = None) -> None:
        """Store what is known of the agent."""
        for name, value in (("gamma", gamma), ("maximizes_entropy", maximizes_entropy)):
            if value is not None:
                self._record[name] = value

    @property
    def goal_value(self) -> float:
        """What a standard reward of 1 is multiplied by.

        SAC's entropy term starts at about 1 per step, which would dwarf a single goal of 1.
        """
        is_scaled = self._record["maximizes_entropy"] and not self._record["is_dense"]
        return 100.0 if is_scaled and not self.pays_for_survival else 1.0

    @property
    def pays_for_survival(self) -> bool:
        """Whether the largest reward so far is a positive baseline, which is then not removed.

        Such a task has no goal, and removing its baseline would make its reward sparse.
        """
        return bool(self._record["baseline"] > 0 and not np.count_nonzero(self._peaks[0]))

    def compute_scale(self, decay_power: int) -> float:
        """Return the bonus for average novelty, times the failure rate to `decay_power`.

        The mean over the whole run keeps a bonus that distracts from the goal from feeding itself.
        """
        record = self._record
        overall_rate = record["success_count"] / (record["episode_count"] or 1)
        failure_rate = 1 - float(max(record["success_rate"], overall_rate))
        return DEFAULT_SCALE * self.goal_value * failure_rate**decay_power

    def compute_final_bonuses(self, rewards: Array, bonuses: Array, scale: float) -> Array:
        """Return the bonuses of steps that terminate with these standard `rewards`.

        A goal also earns the average bonus of all future steps. A failure earns none.
        """
        horizon = self.gamma / (1 - self.gamma) if self.gamma < 1 else 0
        return np.where((rewards > 0) & (not self.pays_for_survival), bonuses + scale * horizon, 0)

    @property
    def unit(self) -> float:
        """The task reward that becomes 1."""
        if self.pays_for_survival:
            return float(self._record["baseline"])
        return float(_compute_unit(self._peaks, self._record["control_cost"]))

    def normalize(self, outcome: StepOutcome, actions: Array, *, learn: bool) -> Array:
        """Return the standard rewards of one step of all envs. `actions` are encoded."""
        rewards = np.asarray(outcome.rewards, np.float64)
        if learn and not self._record["is_fitted"]:
            self._extend_sample(rewards, ~(outcome.terminated | outcome.is_reset), actions)
        flags = outcome.terminated, outcome.done, outcome.is_reset
        standard = _normalize(rewards, *flags, self._state, self._peaks, learn)
        return rewards / self.unit if self.pays_for_survival else self.goal_value * standard

    def get_arrays(self) -> dict[str, Array]:
        """Return the live state."""
        return {"rewards.state": self._state.view(float), "rewards.peaks": self._peaks}

    def _extend_sample(self, rewards: Array, is_regular: Mask, actions: Array) -> None:
        count = self._sample_count % len(self._sample)  # an earlier checkpoint may have been loaded
        columns = rewards, np.abs(actions).sum(1), np.square(actions).sum(1)
        self._sample[count] = np.where(is_regular & np.isfinite(rewards), columns, np.nan).T
        self._sample_count = count = count + 1
        self._record["is_fitted"] = is_full = count == len(self._sample)
        if is_full or count.bit_count() == 1:
            fit, fields = _fit_baseline(self._sample[:count]), self._state.view(float)[:3]
            if fit != tuple(fields):
                fields[:], self._peaks[:] = fit, 0
                offsets = np.nan_to_num(self._sample[:count, :, 0] - fit[0])
                sizes = np.array([offsets.max(), -offsets.min()])
                self._peaks[:, 0] = sizes * (sizes > max(fit[1], 1e-5 * abs(fit[0])))


def _fit_baseline(sample: Array) -> tuple[float, float, bool]:
    """Return the first three fields of `STATE`.

    `sample` is (steps, envs, 3): a reward, and its action's L1 norm and squared L2 norm.
    """
    if not (is_valid := ~np.isnan(sample[..., 0])).any():
        return 0, 0, False
    quantiles = (0.25, 0.5, 0.75, 0.95)
    low, median, high, top = np.quantile(sample[is_valid, 0], quantiles, method="higher")
    if low == high or top > 0:
        return median, 0, low < high
    # Costs that the action's norm does not explain, and that persist, are a dense signal.
    means = sample[is_valid].mean(0)
    centered = np.nan_to_num(sample - means)
    costs, norms = centered[..., 0], centered[..., 1:]
    slopes = np.linalg.lstsq(norms.reshape(-1, 2), costs.ravel(), rcond=1e-6)[0]
    residuals = costs - norms @ slopes
    variance = np.square(residuals[1:]).sum() + 1e-6 * np.square(costs).sum()
    if (residuals[1:] * residuals[:-1]).sum() > variance / 2:
        return median, 0, True
    return np.clip(means[0] - means[1:] @ slopes, top, 0), high - low, False


@jit
def _compute_unit(peaks: Array, control_cost: float) -> float:
    """Return the size of the largest gains; or until there is one, of the costs.

    A peak is an outlier only above a size that recurs. Among heavy-tailed gains none does, and
    ignoring the largest would inflate the others by orders of magnitude.
    """
    has_gain = peaks[0].any()
    sizes = np.sort(peaks[0 if has_gain else 1])[::-1]
    recurs = sizes[2:] > 0.8 * sizes[:-2]
    unit: float = sizes[recurs[: _OUTLIER_COUNT + 1].argmax()]
    unit = unit if has_gain else max(unit, _CONTROL_COST_UNIT * control_cost)
    return unit if unit > 0 else 1.0


@jit
def _normalize(
    rewards: Array,
    terminated: Mask,
    done: Mask,
    is_reset: Mask,
    states: Array,
    peaks: Array,
    learn: bool,
) -> Array:
    state, shifted = states[0], np.zeros(len(rewards))
    for env, reward in enumerate(rewards):
        if is_reset[env]:
            continue
        # Without discounting, a cost per step is not a potential.
        shift = state["baseline"] * (state["gamma"] < 1)
        shift /= 1 - state["gamma"] if terminated[env] and shift else 1.0
        if not abs(reward - shift) <= 1e-5 * abs(shift):  # a VecEnv rounds rewards to float32
            shifted[env] = reward - shift
        size, side = abs(shifted[env]), int(shifted[env] < 0)
        if learn and state["control_cost"] < size < np.inf:
            size *= _DEATHS_PER_GOAL if side and terminated[env] else 1
            peaks[side, 0] = max(peaks[side, 0], size)
    standard = shifted / _compute_unit(peaks, state["control_cost"]) if shifted.any() else shifted
    for env in range(len(rewards) if learn else 0):
        if done[env] and np.isfinite(standard[env]):
            score = min(max(standard[env], 0.0), 1.0)
            state["episode_count"] += 1
            state["success_count"] += score
            state["success_rate"] += (score - state["success_rate"]) / _WINDOW_SIZE
        state["step_count"] += 1
        for side in range(2 if state["step_count"] % _BLOCK_SIZE == 0 else 0):
            if peaks[side, 0]:
                peaks[side, 1:], peaks[side, 0] = peaks[side, :-1].copy(), 0
    return standard
