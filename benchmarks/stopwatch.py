"""Measures the CPU time of each layer within one run, so that machine load affects all equally."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import VecEnv


class Stopwatch:
    """Accumulates time by name in `seconds`, including nested calls. The default is CPU time."""

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or time.process_time
        self.seconds: dict[str, float] = defaultdict(float)

    def wrap_function(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that its time is added to `seconds[name]`."""

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start = self._clock()
            result = function(*args, **kwargs)
            self.seconds[name] += self._clock() - start
            return result

        return call_timed

    def patch_layers(self, **layers: VecEnv) -> None:
        """Patch each layer's step methods to record their time under the layer's keyword."""
        for name, layer in layers.items():
            for method in ("step_async", "step_wait"):
                vars(layer)[method] = self.wrap_function(name, getattr(layer, method))
