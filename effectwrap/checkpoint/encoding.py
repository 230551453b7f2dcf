"""Encodes state as safetensors bytes, with a JSON manifest, a format version and a checksum."""

import hashlib
import json
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load as deserialize
from safetensors.numpy import save as serialize

from effectwrap.checkpoint.migrations import READABLE_VERSIONS, create_entry
from effectwrap.core.component import FORMAT_VERSION, CheckpointError, StateDict
from effectwrap.core.types import Array

MAX_BYTES = 8 * 2**30
_HEADER_OFFSET = 8
StateDicts = dict[str, list[StateDict]]
"""By component name. A list has several entries if each sub-env had its own component."""


def encode_checkpoint(states: StateDicts) -> bytes:
    """Return the contents of a checkpoint file. Equal states give equal bytes."""
    arrays = {
        f"{name}/{index}/{key}": array.copy(order="C")
        for name, entries in states.items()
        for index, state in enumerate(entries)
        for key, array in state.arrays.items()
    }
    # An agent may store an entry again before any wrapper has migrated it.
    descriptions = {
        name: [state.description | {"format": state.version} for state in entries]
        for name, entries in states.items()
    }
    manifest = json.dumps(descriptions)
    checksum = _compute_checksum(manifest, arrays)
    metadata = {"effectwrap": str(FORMAT_VERSION), "manifest": manifest, "sha256": checksum}
    if len(contents := serialize(arrays, metadata)) > MAX_BYTES:
        raise ValueError(
            f"The checkpoint has {len(contents):,} bytes, and the limit is {MAX_BYTES >> 30} GiB. "
            "Use a vector form of the wrappers, which has one learner, or a smaller width."
        )
    # Safetensors writes metadata in random order, which would make equal state dicts differ.
    header, header_end = _read_header(contents)
    text = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    padded = text.ljust(header_end - _HEADER_OFFSET)
    return b"".join([contents[:_HEADER_OFFSET], padded, memoryview(contents)[header_end:]])


def decode_checkpoint(contents: bytes, label: str) -> StateDicts:
    """Invert `encode_checkpoint`, for any readable version. `label` names the source in errors."""
    try:
        arrays = deserialize(contents)
    except (SafetensorError, KeyError) as error:
        raise CheckpointError(
            f"{label} is truncated, damaged or not a checkpoint ({error}). Use a complete file "
            "from effectwrap.save; open an SB3 .zip with the algorithm's load."
        ) from None
    metadata = _read_header(contents)[0].get("__metadata__") or {}
    version, manifest = _parse_version(metadata, label), metadata.get("manifest", "")
    if metadata.get("sha256") != _compute_checksum(manifest, arrays):
        raise CheckpointError(f"{label} is damaged: its checksum is wrong. Use another copy.")
    states = {
        name: [create_entry(name, description, version) for description in descriptions]
        for name, descriptions in json.loads(manifest).items()
    }
    for full_key, array in arrays.items():
        name, index, key = full_key.split("/", 2)
        states[name][int(index)].arrays[key] = array
    return states


def _read_header(contents: bytes) -> tuple[dict[str, Any], int]:
    """Return the JSON header and its end offset. Safetensors gives metadata only for files."""
    end = _HEADER_OFFSET + int.from_bytes(contents[:_HEADER_OFFSET], "little")
    return json.loads(contents[_HEADER_OFFSET:end]), end


def _parse_version(metadata: dict[str, str], label: str) -> int:
    if (version := metadata.get("effectwrap")) is None:
        raise CheckpointError(
            f"{label} is not an effectwrap checkpoint. Use a file from effectwrap.save."
        )
    if version not in map(str, READABLE_VERSIONS):
        raise CheckpointError(
            f"{label} has checkpoint format {version}, and this release reads formats "
            f"{READABLE_VERSIONS}. Upgrade effectwrap, or use the version that wrote it."
        )
    return int(version)


def _compute_checksum(manifest: str, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
