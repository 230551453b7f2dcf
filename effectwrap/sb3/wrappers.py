"""The wrappers for an SB3 `VecEnv`. Each has one component for all envs."""

from effectwrap.sb3.adapter import VecEnvAdapter
from effectwrap.wrappers.adaptive import AdaptiveMixin
from effectwrap.wrappers.mixins import BonusMixin, RepresentationMixin
from effectwrap.wrappers.path_curriculum import PathPoolMixin


class VecControlledEffectBonus(BonusMixin, VecEnvAdapter):
    """`effectwrap.ControlledEffectBonus`, with its arguments, for an SB3 `VecEnv`.

    Put any `VecNormalize` outside this wrapper.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> VecControlledEffectBonus(make_vec_env("CartPole-v1", 4), scale=0.01).scale
        0.01
    """


class VecCausalRep(RepresentationMixin, VecEnvAdapter):
    """`effectwrap.CausalRepWrapper`, with its arguments, for an SB3 `VecEnv`.

    Put any `VecNormalize` outside this wrapper.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> VecCausalRep(make_vec_env("Pendulum-v1", 4)).reset().shape
        (4, 19)
    """


class VecPathCurriculum(PathPoolMixin, VecEnvAdapter):
    """`effectwrap.PathCurriculum`, with its arguments, for an SB3 `VecEnv`.

    It pools the failures of all envs. It adds a `PathCurriculum` to each env of a `DummyVecEnv`;
    each env of a `SubprocVecEnv` must already have one.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> from effectwrap import search_states
        >>> archive = search_states("FrozenLake-v1", 2000, progress=False)
        >>> VecPathCurriculum(make_vec_env("FrozenLake-v1", 4), archive).progress_reward
        0.1
    """


class VecAdaptiveCurriculum(AdaptiveMixin, VecEnvAdapter):
    """`effectwrap.AdaptiveCurriculum`, with its arguments, for an SB3 `VecEnv`.

    It pools the episodes of all envs, each of which needs an `InterventionCurriculum`.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> from effectwrap import InterventionCurriculum
        >>> venv = make_vec_env("Pendulum-v1", 4, wrapper_class=InterventionCurriculum)
        >>> VecAdaptiveCurriculum(venv).ranges()["m"]
        (1.0, 1.0)
    """
