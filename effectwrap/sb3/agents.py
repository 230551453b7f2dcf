"""How an agent's state is stored. Saved agents name this module's import path, so it must stay.

The representation is one entry of the policy's state dict. Everything else is one compressed
attribute of the model.
"""

import zlib
from typing import Any

import numpy as np
import torch

from effectwrap.causalcf.representation import Representation
from effectwrap.checkpoint.encoding import StateDicts, decode_checkpoint, encode_checkpoint
from effectwrap.core.memory import mark_disposable
from effectwrap.sb3.agent_state import AgentState

_COMPRESSION_LEVEL = 1  # the tables are mostly zeros, so higher levels only cost time


def encode_tensor(entries: StateDicts) -> torch.Tensor:
    """Return a checkpoint as a tensor of bytes."""
    return torch.from_numpy(np.frombuffer(encode_checkpoint(entries), np.uint8).copy())


def decode_tensor(tensor: torch.Tensor) -> StateDicts:
    """Invert `encode_tensor`. A cast of the weights to any float dtype preserves byte values."""
    contents = tensor.to("cpu", torch.uint8).numpy().tobytes()
    return decode_checkpoint(contents, "The effectwrap entry of the policy's weights")


class SavedState:
    """The model's attribute that `model.save` pickles."""

    __slots__ = ("state",)  # SB3 would also write the contents of a `__dict__` as text

    def __init__(self, state: AgentState) -> None:
        self.state = state

    def __reduce__(self) -> tuple[object, ...]:
        entries = self.state.get_entries()
        entries.pop(Representation.name, None)
        return restore_state, (zlib.compress(encode_checkpoint(entries), _COMPRESSION_LEVEL),)


def restore_state(compressed: bytes) -> SavedState:
    """Unpickle a `SavedState`. That also imports effectwrap, before SB3 builds the policy."""
    state = AgentState(decode_checkpoint(zlib.decompress(compressed), "The agent's file"))
    mark_disposable(state)
    return SavedState(state)


class CarriedState(dict[str, Any]):
    """Format 4 stored the whole state as this entry of the state dict's metadata."""

    def __init__(self, tensor: torch.Tensor, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        self.tensor = tensor

    def __reduce__(self) -> tuple[object, ...]:
        return CarriedState, (self.tensor, dict(self))


def stored_identity(identity: str) -> str:
    """Format 4 pickled the representation's identity as a call of this function."""
    return identity


# SB3 reads weights with `weights_only`, which admits only the classes that are listed.
torch.serialization.add_safe_globals([CarriedState])
