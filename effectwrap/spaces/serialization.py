"""JSON serialization of the spaces that SB3 supports."""

from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array, Space


def encode_space(space: Space) -> dict[str, Any] | None:
    """Return `space` as a JSON value, or None if SB3 does not support its type."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "spaces": [[key, encode_space(s)] for key, s in space.items()]}
    if isinstance(space, spaces.Box):
        bounds = {"low": _encode_bound(space.low), "high": _encode_bound(space.high)}
        return {"kind": "Box", "dtype": str(space.dtype), **bounds, "shape": list(space.shape)}
    dtype = {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, spaces.MultiDiscrete):
        ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", **ranges, **dtype}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    return None


def decode_space(encoded: dict[str, Any] | None) -> Space:
    """Rebuild a space from the result of `encode_space`."""
    if encoded is None:
        raise ValueError(
            "Unsupported space: expected Box, Discrete, MultiDiscrete, MultiBinary or Dict. "
            "Convert it in an inner wrapper."
        )
    fields = dict(encoded)
    kind = fields.pop("kind")
    if kind == "Dict":
        return spaces.Dict([(key, decode_space(member)) for key, member in fields["spaces"]])
    if kind == "Box":
        low, high = (np.full(fields["shape"], fields[k], fields["dtype"]) for k in ("low", "high"))
        return spaces.Box(low, high, dtype=low.dtype.type)
    classes = {c.__name__: c for c in (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)}
    space: Space = classes[kind](**fields)
    return space


def _encode_bound(values: Array) -> Any:
    """Return a scalar if all `values` are equal, as in an image, and a nested list otherwise."""
    return values.flat[0].item() if (values == values.flat[0]).all() else values.tolist()
