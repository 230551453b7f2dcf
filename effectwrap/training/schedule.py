"""Skips updates while the loss is on a plateau."""

_WINDOW_SIZE = 32  # updates
_MIN_DECREASE = 0.02  # relative to the reference loss
_MIN_INCREASE = 0.1  # a larger increase indicates new data


class UpdateSchedule:
    """Halves the update rate while the loss is on a plateau, and doubles it when it changes."""

    def __init__(self) -> None:
        self._stride, self._skipped, self._loss_count = 1, 0, 0
        self._loss_sum, self._reference_loss = 0.0, float("inf")

    def should_update(self, loss: float, max_stride: int) -> bool:
        """Return whether to run a scheduled update. Call it once for each, with the latest loss.

        `loss` must be positive. At least one of every `max_stride` updates is run.
        """
        self._stride = min(self._stride, max_stride)
        self._skipped = (self._skipped + 1) % self._stride
        if self._skipped:
            return False
        self._loss_count, self._loss_sum = self._loss_count + 1, self._loss_sum + loss
        if self._loss_count == _WINDOW_SIZE:
            mean, reference = self._loss_sum / _WINDOW_SIZE, self._reference_loss
            self._loss_count, self._loss_sum = 0, 0.0
            if (1 - _MIN_DECREASE) * reference < mean < (1 + _MIN_INCREASE) * reference:
                self._stride = 2 * self._stride
            else:
                self._stride, self._reference_loss = max(self._stride // 2, 1), mean
        return True
