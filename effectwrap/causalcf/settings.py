"""Settings of CF_model and of the representation."""

from dataclasses import dataclass

from effectwrap.config.fields import define_setting, parse_fields
from effectwrap.config.parsing import Integer, Nullable, Number, OneOf, TupleOf
from effectwrap.config.settings import LearnerSettings


@dataclass(frozen=True, kw_only=True)
class RepresentationSettings(LearnerSettings):
    """Settings of `CausalRepWrapper`; each is also one of its keywords."""

    mode: str = define_setting("episode", OneOf("episode", "constant"))
    """"episode" infers the representation from the episode so far; "constant" is one vector."""
    size: int = define_setting(16, Integer(1, 1024))
    """Number of values in the representation."""
    products: int | None = None
    """How many of the `size` values may be products of causes and state. None is `size // 2`."""
    drift: float = define_setting(0.0005, Number(0, 1))
    """Variance of a cause's change per step. A larger value tracks changes faster."""
    slots: tuple[tuple[int, ...], ...] | None = define_setting(
        None, Nullable(TupleOf(TupleOf(Integer())))
    )
    """For a flat observation, the indices of each object's features. None makes one slot."""
    history: int = define_setting(4, Integer(0, 16))
    """Earlier steps that condition each step. Wide observations get fewer, but at least one."""
    annealing_updates: int = define_setting(150, Integer())
    """Updates over which the noise floor falls, so that several causes are found. 0 disables it."""
    context: int = define_setting(32, Integer(1, 1024))
    """Maximum number of steps that the encoder takes from each training segment."""
    horizon: int = define_setting(8, Integer(1, 1024))
    """Steps that the decoder rolls out in training."""
    width: int = 64
    learning_rate: float = 6e-3
    batch_size: int = 16
    replay_bytes: int = 32 * 2**20
    train_every: int = 200
    warmup_updates: int = 280

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_fields(self, products=Nullable(Integer(0, self.size)))

    @property
    def product_count(self) -> int:
        """`products`, with None resolved to its default."""
        return self.size // 2 if self.products is None else self.products
