"""The action space that the grid worlds share."""

import numpy as np

MOVES = np.array([(0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)])
"""The (row, column) offset of each action: stay, left, right, up, down."""


def parse_action(action: object) -> int:
    """Return `action`, which may be an array of one value, as an index into `MOVES`."""
    index = np.asarray(action).item()
    if index not in range(len(MOVES)):
        raise ValueError(f"action must be an integer from 0 to {len(MOVES) - 1}, not {action!r}.")
    return int(index)
