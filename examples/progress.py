"""A progress bar and a learning curve, for the examples."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from tqdm.auto import tqdm


class ProgressCallback(BaseCallback):
    """Shows a progress bar, and records the mean return of recent episodes in `curve`."""

    def __init__(self, label: str, steps: int) -> None:
        super().__init__()
        self.label, self.bar = label, tqdm(desc=label, total=steps, unit="step")
        self.curve: list[tuple[int, float]] = []

    def _on_step(self) -> bool:
        self.bar.update(min(self.num_timesteps, self.bar.total) - self.bar.n)
        return True

    def _on_rollout_end(self) -> None:
        if episodes := self.model.ep_info_buffer:
            self.curve.append((self.num_timesteps, np.mean([episode["r"] for episode in episodes])))
            self.bar.set_postfix(task_return=self.curve[-1][1], refresh=False)

    def _on_training_end(self) -> None:
        self.bar.close()


def plot_curves(curves: dict[str, list[tuple[int, float]]], title: str, path: Path) -> None:
    """Plot labeled (step, return) curves, and save the figure to `path`."""
    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(*np.reshape(curve, (-1, 2)).T, label=label)
    axes.set(title=title, xlabel="Steps", ylabel="Mean return of recent episodes")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}")
