"""The wrappers for a Gymnasium `VectorEnv`. Each has one component for all envs."""

from effectwrap.vector.adapter import VectorEnvAdapter
from effectwrap.wrappers.adaptive import AdaptiveMixin
from effectwrap.wrappers.mixins import BonusMixin, RepresentationMixin
from effectwrap.wrappers.path_curriculum import PathPoolMixin


class ControlledEffectBonus(BonusMixin, VectorEnvAdapter):
    """`effectwrap.ControlledEffectBonus`, with its arguments, for a Gymnasium `VectorEnv`.

    It works in any autoreset mode. A step that resets an env earns no bonus.

    Examples:
        >>> import gymnasium
        >>> ControlledEffectBonus(gymnasium.make_vec("CartPole-v1", 4), scale=0.01).scale
        0.01
    """


class CausalRepWrapper(RepresentationMixin, VectorEnvAdapter):
    """`effectwrap.CausalRepWrapper`, with its arguments, for a Gymnasium `VectorEnv`.

    Examples:
        >>> import gymnasium
        >>> CausalRepWrapper(gymnasium.make_vec("Pendulum-v1", 4)).reset()[0].shape
        (4, 19)
    """


class PathCurriculum(PathPoolMixin, VectorEnvAdapter):
    """`effectwrap.PathCurriculum`, with its arguments, for a Gymnasium `VectorEnv`.

    It pools the failures of all envs. It adds a `PathCurriculum` to each env of a `SyncVectorEnv`;
    each env of an `AsyncVectorEnv` must already have one.

    Examples:
        >>> import gymnasium
        >>> from effectwrap import search_states
        >>> archive = search_states("FrozenLake-v1", 2000, progress=False)
        >>> PathCurriculum(gymnasium.make_vec("FrozenLake-v1", 4), archive).progress_reward
        0.1
    """


class AdaptiveCurriculum(AdaptiveMixin, VectorEnvAdapter):
    """`effectwrap.AdaptiveCurriculum`, with its arguments, for a Gymnasium `VectorEnv`.

    It pools the episodes of all envs, each of which needs an `InterventionCurriculum`.

    Examples:
        >>> import gymnasium
        >>> from effectwrap import InterventionCurriculum
        >>> envs = gymnasium.make_vec("Pendulum-v1", 4, wrappers=[InterventionCurriculum])
        >>> AdaptiveCurriculum(envs).ranges()["m"]
        (1.0, 1.0)
    """
