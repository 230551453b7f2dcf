"""The bonus and the representation for a single Gymnasium env."""

from effectwrap.wrappers.adapter import EnvAdapter
from effectwrap.wrappers.mixins import BonusMixin, RepresentationMixin


class ControlledEffectBonus(BonusMixin, EnvAdapter):
    """Adds an exploration bonus: the novelty of what the agent itself controlled.

    Each step's info has `extrinsic_reward`, `intrinsic_reward` and `total_reward`. The settings
    `scale`, `task_weight` and `max_bonus` are attributes that can be assigned while the env runs.

    Args:
        env: A single Gymnasium env.
        settings: A `BonusSettings`, or a dict of its fields.
        **keywords: Single fields, which override those of `settings`.

    Raises:
        TypeError: The env is of another kind. The message names the wrapper to use.
        ValueError: A setting or a space is unsupported, or the inner wrappers conflict.

    Examples:
        >>> from effectwrap import make
        >>> env = ControlledEffectBonus(make("KeyDoor"), scale=0.01)
        >>> _ = env.reset(seed=0)
        >>> _, reward, _, _, info = env.step(1)
        >>> reward == info["extrinsic_reward"] + info["intrinsic_reward"]
        True
    """


class CausalRepWrapper(RepresentationMixin, EnvAdapter):
    """Appends a learned representation of the episode's hidden causes to each observation.

    Args:
        env: A single Gymnasium env.
        settings: A `RepresentationSettings`, or a dict of its fields.
        **keywords: Single fields, which override those of `settings`.

    Raises:
        TypeError: The env is of another kind. The message names the wrapper to use.
        ValueError: A setting or a space is unsupported, or the inner wrappers conflict.

    Examples:
        >>> from effectwrap import make
        >>> CausalRepWrapper(make("Pendulum-v1"), size=8).observation_space.shape
        (11,)
    """
