"""CausalWorld's pretrained actors, read without TensorFlow or pickle."""

import io
import zipfile
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from effectwrap.config.parsing import OneOf
from effectwrap.core.types import Array
from effectwrap.envs.causalworld import package
from effectwrap.envs.causalworld.tasks import TASKS


class Layer(NamedTuple):
    weight: Array
    """Of shape (input size, output size)."""
    bias: Array


@dataclass(frozen=True)
class Actor:
    """A deterministic policy for one observation or a batch. It requires `skip_frame=3`.

    It reads only the first `input_size` values, so it ignores an appended representation.
    """

    task: str
    hidden: tuple[Layer, ...]
    action: Layer
    value: Layer
    log_std: Array

    @property
    def input_size(self) -> int:
        return len(self.hidden[0].weight)

    def __call__(self, observation: Array) -> Array:
        values = np.asarray(observation, np.float32)[..., : self.input_size]
        if values.shape[-1] < self.input_size:
            raise ValueError(
                f"observation has {values.shape[-1]} values, but the {self.task} actor needs "
                f"{self.input_size}. Use it on make({self.task!r})."
            )
        for weight, bias in self.hidden:
            values = np.tanh(values @ weight + bias)
        actions: Array = (values @ self.action.weight + self.action.bias).clip(-1, 1)
        return actions


def load_actor(task: str) -> Actor:
    """Load CausalWorld's pretrained actor, as a function from observations to actions.

    Args:
        task: Pushing, Picking, Stacking2, Reaching or PickAndPlace.

    Raises:
        ValueError: The task has no actor.

    Examples:
        >>> load_actor("Pushing")(np.zeros(56)).shape
        (9,)
    """
    task = OneOf(*(name for name in TASKS if TASKS[name].actor))("task", task)
    path = package.find_directory() / "assets" / "baseline_actors" / f"{TASKS[task].actor}.zip"
    with zipfile.ZipFile(path) as archive:
        arrays = np.load(io.BytesIO(archive.read("parameters")), allow_pickle=False)
    first, second, action, value = (
        Layer(arrays[f"model/{name}/w:0"], arrays[f"model/{name}/b:0"])
        for name in ("shared_fc0", "shared_fc1", "pi", "vf")
    )
    return Actor(task, (first, second), action, value, arrays["model/pi/logstd:0"][0])
