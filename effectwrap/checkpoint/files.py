"""Reads checkpoint files, and writes them atomically."""

import glob
import os
import time
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

from effectwrap.checkpoint.encoding import (
    MAX_BYTES,
    StateDicts,
    decode_checkpoint,
    encode_checkpoint,
)
from effectwrap.core.component import CheckpointError
from effectwrap.core.types import PathLike

_STALE_FILE_SECONDS = 600


def write_checkpoint(path: PathLike, states: StateDicts) -> None:
    """Write `states` to `path`. An interrupted write leaves the previous file intact."""
    target = _add_default_suffix(path)
    # SB3 adds no ".zip" to a name that contains a dot, such as "run.final".
    if target.suffix.lower() == ".zip" or zipfile.is_zipfile(target):
        raise ValueError(
            f"{path} is, or is named like, an SB3 model, which saving would overwrite. Give the "
            "checkpoint a different name, such as one that ends in .safetensors."
        )
    write_atomically(target, encode_checkpoint(states))


def read_checkpoint(path: PathLike) -> StateDicts:
    """Return all entries of a checkpoint file, or raise `CheckpointError` if it is damaged."""
    if not (source := _add_default_suffix(path)).is_file():
        source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {source}. Check the path.")
    if source.stat().st_size > MAX_BYTES:
        raise CheckpointError(
            f"{source} is over {MAX_BYTES >> 30} GiB, the limit of a checkpoint. Check the path."
        )
    return decode_checkpoint(source.read_bytes(), str(source))


def write_atomically(path: PathLike, contents: bytes) -> None:
    """Replace the file at `path` in one operation, creating its directory if necessary."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory. Give the path of a file in it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):  # a recent one may belong to a save in progress
            if time.time() - leftover.stat().st_mtime > _STALE_FILE_SECONDS:
                leftover.unlink()
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _add_default_suffix(path: PathLike) -> Path:
    """Add ".safetensors" to a name such as "run1" or "rate_0.001", so that SB3 ignores it."""
    path = Path(path).expanduser()
    has_suffix = path.suffix[1:2].isalpha()
    return path if has_suffix or path.is_dir() else path.with_name(path.name + ".safetensors")
