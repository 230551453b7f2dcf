"""Fits CEN to a dataset."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from effectwrap.cen.learner import get_replay_fields
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.config.fields import build_dataclass, expand_keywords
from effectwrap.config.parsing import Integer
from effectwrap.exploration.bonus import Bonus
from effectwrap.exploration.settings import BonusSettings
from effectwrap.offline.collection import Dataset
from effectwrap.training.replay import compute_replay_bytes
from effectwrap.wrappers.stack.persistence import load_state_dicts

_CALIBRATION_SIZE = 256  # transitions from which the bonus's background and symbols are set
_MAX_SHARDS = 64  # contiguous segments of a dataset, each written to the replay buffer as one env


def fit_cen(
    data: Dataset,
    updates: int = 10_000,
    settings: BonusSettings | Mapping[str, Any] | None = None,
    *,
    progress: bool = True,
    **keywords: Any,
) -> Bonus:
    """Train CEN on a dataset. The result has `explain`, and `effectwrap.save` accepts it.

    Args:
        data: The dataset that `collect` returned.
        updates: How many gradient steps to take.
        settings: A `BonusSettings`, or a dict of its fields.
        **keywords: Single fields, which override those of `settings`.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: A setting is invalid, or must be passed to `collect`.

    Examples:
        >>> from effectwrap import collect, make
        >>> env = make("KeyDoor")
        >>> model = fit_cen(collect(env, 100, progress=False), 5, progress=False)
        >>> model.explain(env.reset()[0], 2, env.step(2)[0]).mask.shape
        (6, 12, 15)
    """
    updates = Integer(1)("updates", updates)
    settings = build_dataclass(BonusSettings, settings, **keywords)
    if settings.blame != "cen":
        raise ValueError(f"blame={settings.blame!r} has no network to fit. Pass blame='cen'.")
    layout, shard_count = data.layout, min(_MAX_SHARDS, len(data))
    if settings.frame_stack is not None or settings.channels != "auto":
        raise ValueError(
            f"fit_cen received frame_stack={settings.frame_stack}, channels={settings.channels!r}, "
            "but the dataset's layout is fixed. Pass frame_stack and channels to collect."
        )
    if settings.keys is not None:
        raise ValueError(
            f"fit_cen reads every key, not keys={settings.keys}. Filter the env's observation."
        )
    keys = tuple(getattr(layout.space, "keys", tuple)()) or None
    settings = replace(settings, channels=layout.channels, keys=keys)
    row_count = len(data.frames[0]) + shard_count * layout.history
    spaces_and_wrapping = layout.space, data.action_space, layout.wrapping
    model = Bonus(*spaces_and_wrapping, 1, settings)
    if settings.checkpoint is not None:
        load_state_dicts(model, read_checkpoint(settings.checkpoint))
    fields = get_replay_fields(model.learner.views, data.actions.shape[1])
    settings = replace(settings, replay_bytes=compute_replay_bytes(fields, row_count, shard_count))
    trainer = Bonus(*spaces_and_wrapping, shard_count, settings)
    trainer.load_state_dict(model.state_dict())
    _fill_replay(trainer, data, shard_count)
    trainer.learner.fit(updates, "Fitting CEN" if progress else None)
    # Initialize the background and the symbol tables, which a frozen bonus cannot learn.
    sample = data.get_batch(np.arange(0, len(data), math.ceil(len(data) / _CALIBRATION_SIZE)))
    sample = trainer.downscaler.downscale_transitions(sample)
    trainer.scorer.elements.update_background([frames[:1, -1] for frames in sample.before])
    trainer.scorer.find_changes(sample, learn=True)
    model.load_state_dict(trainer.state_dict())  # excludes the large replay buffer
    model.learner.losses = trainer.learner.losses
    return model


def _fill_replay(model: Bonus, data: Dataset, shard_count: int) -> None:
    starts_sequence = np.diff(data.rows, prepend=-1) > 1
    shard_size = math.ceil(len(data) / shard_count)
    for offset in range(shard_size):
        indices = np.arange(offset, len(data), shard_size)
        model.learner.replay.end_sequences(np.flatnonzero(starts_sequence[indices]))
        batch = model.downscaler.downscale_transitions(data.get_batch(indices))
        model.learner.measure_noise(batch)
        model.learner.add_transitions(batch)


vars(fit_cen)["__signature__"] = expand_keywords(fit_cen, BonusSettings)
