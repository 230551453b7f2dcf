"""Settings that both learning methods have."""

from dataclasses import dataclass

from effectwrap.config.fields import Settings, define_setting
from effectwrap.config.parsing import (
    Integer,
    Nullable,
    Number,
    OneOf,
    parse_boolean,
    parse_byte_count,
    parse_device,
    parse_path,
)


@dataclass(frozen=True, kw_only=True)
class LearnerSettings(Settings):
    """How a network is built, fed and trained. Every count is in transitions, over all envs."""

    seed: int | None = define_setting(0, Nullable(Integer()))
    """Seeds the weights and all sampling. None takes fresh entropy."""
    device: str = define_setting("auto", parse_device)
    """A torch device. "auto" is the CPU, which suits these small networks."""
    checkpoint: str | None = define_setting(None, Nullable(parse_path))
    """A file from `effectwrap.save` to start from."""
    frozen: bool = define_setting(False, parse_boolean)
    """Start frozen, as after `effectwrap.freeze`."""
    frame_stack: int | None = define_setting(None, Nullable(Integer(1)))
    """Frames in each observation, newest last. None reads it from the wrappers beneath."""
    channels: str = define_setting("auto", OneOf("auto", "first", "last"))
    """Where an image's channel axis is: "first", "last", or "auto" to guess from its shape."""
    width: int = define_setting(128, Integer(4, 4096))
    """Hidden units in a layer."""
    learning_rate: float = define_setting(1e-3, Number(1e-8, 1))
    """Adam's rate."""
    batch_size: int = define_setting(128, Integer(1, 65536))
    """Transitions in an update; for the representation, pairs of segments."""
    replay_bytes: int = define_setting(256 * 2**20, parse_byte_count)
    """The replay's cap, in bytes or as in "256 MiB"."""
    learning_starts: int = define_setting(32, Integer(1))
    """Transitions before the first update."""
    train_every: int = define_setting(128, Integer(1))
    """Transitions between updates in the long run. Some are skipped on a plateau of the loss."""
    warmup_updates: int = define_setting(1000, Integer())
    """Extra updates, made early at a fading rate, so that the model is soon of use."""

    @property
    def is_layout_pinned(self) -> bool:
        """Whether each array is its own part, and a stack's axis is guessed from its shape."""
        return True
