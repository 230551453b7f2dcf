"""The CEN paper's definitions, on perceived effects of shape (actions, ...)."""

import numpy as np

from effectwrap.core.types import Array


def controllable(effects: Array) -> Array:
    """Return a mask of the elements whose effect depends on the action (Eq. 2).

    Examples:
        >>> controllable(np.array([[0, 5], [0, 5], [3, 5]])).tolist()
        [True, False]
    """
    mask: Array = (effects != effects[0]).any(0)
    return mask


def controlled_by_mean(effects: Array, action: int) -> Array:
    """Return the controlled effect of `action` (Eq. 5), with the mean as the normal effect.

    Examples:
        >>> controlled_by_mean(np.array([[0, 5], [0, 5], [3, 5]]), 0).tolist()
        [-1.0, 0.0]
    """
    controlled: Array = effects[action] - effects.mean(0)
    return controlled


def controlled_by_mode(effects: Array, action: int) -> Array:
    """Return the controlled effect of `action` (Eq. 5), with the mode as the normal effect.

    Of several modes, the one with the smallest magnitude is used.

    Examples:
        >>> controlled_by_mode(np.array([[0, 5], [0, 5], [3, 5]]), 2).tolist()
        [3, 0]
    """
    mask = controllable(effects)
    values = effects[:, mask]
    frequencies = (values[:, None] == values).sum(0)
    mode_rows = np.lexsort((values, np.abs(values), -frequencies), axis=0)[0]
    controlled: Array = np.zeros_like(effects[0])
    controlled[mask] = values[action] - values[mode_rows, np.arange(len(mode_rows))]
    return controlled
