"""Assigning to a setting takes effect or raises, by every route and in every form."""

from dataclasses import fields

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from effectwrap import (
    AdaptiveCurriculum,
    AdaptiveSettings,
    BonusSettings,
    CausalRepWrapper,
    ControlledEffectBonus,
    InterventionCurriculum,
    RepresentationSettings,
    make,
    vector,
)
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker


class CustomWrapper(gym.Wrapper):
    pass


def make_bonus():
    return ControlledEffectBonus(Walker(), FAST_SETTINGS, scale=0)


def make_vec_bonus():
    return VecControlledEffectBonus(DummyVecEnv([Walker]), FAST_SETTINGS, scale=0)


def call_set_attr(env, name, value):
    env.set_attr(name, value)


ROUTES = {
    "own wrapper": (make_bonus, setattr),
    "outer wrapper of ours": (lambda: CausalRepWrapper(make_bonus()), setattr),
    "outer Monitor": (lambda: Monitor(make_bonus()), setattr),
    "set_wrapper_attr": (lambda: Monitor(make_bonus()), lambda env, *x: env.set_wrapper_attr(*x)),
    "VectorEnv": (lambda: vector.ControlledEffectBonus(SyncVectorEnv([Walker]), scale=0), setattr),
    "outer VecMonitor": (lambda: VecMonitor(VecCausalRep(make_vec_bonus())), setattr),
    "set_attr": (lambda: VecMonitor(VecCausalRep(make_vec_bonus())), call_set_attr),
    "set_attr in a sub-env": (lambda: DummyVecEnv([lambda: Monitor(make_bonus())]), call_set_attr),
    "set_attr under a custom wrapper": (
        lambda: DummyVecEnv([lambda: CustomWrapper(make_bonus())]),
        call_set_attr,
    ),
    "set_attr in a worker": (lambda: SubprocVecEnv([make_bonus], "fork"), call_set_attr),
}


def get_reward(env):
    return np.ravel(env.step(np.zeros(1, int) if hasattr(env, "num_envs") else 0)[1])[0]


@pytest.mark.parametrize(("make_env", "assign"), ROUTES.values(), ids=ROUTES)
def test_assignment_takes_effect_or_raises(make_env, assign):
    assign(env := make_env(), "task_weight", 2)
    env.reset()
    assert get_reward(env) == 2
    assign(env, "task_weight", "3")
    assert get_reward(env) == 3
    for name, value, error in [("task_weight", -1, ValueError), ("width", 8, AttributeError)]:
        with pytest.raises(error, match=name):
            assign(env, name, value)
            get_reward(env)
        assert get_reward(env) == 3
    env.close()


@pytest.mark.parametrize(
    "settings_class", [AdaptiveSettings, BonusSettings, RepresentationSettings]
)
def test_no_setting_is_ignored(settings_class):
    env = CausalRepWrapper(ControlledEffectBonus(AdaptiveCurriculum(make("Pendulum-v1"))))
    for field in fields(settings_class):
        if field.metadata.get("mutable"):
            setattr(env, field.name, 0.5)
            assert getattr(env, field.name) == env.env.component.get_setting(field.name) == 0.5
        else:
            with pytest.raises(AttributeError, match=rf"{field.name}.*read-only"):
                setattr(env, field.name, field.default)


def test_read_only_assignment_raises_before_the_first_reset_and_on_a_curriculum():
    (env := VecNormalize(make_vec_bonus())).learning_rate = 0.1
    with pytest.raises(AttributeError, match="learning_rate"):
        env.reset()
    with pytest.raises(AttributeError, match="set_stages"):
        InterventionCurriculum(make("Pendulum-v1")).stages = "m"


def test_setting_is_readable_through_several_vec_env_wrappers():
    env = VecNormalize(VecCausalRep(make_vec_bonus()))
    env.set_attr("scale", 0.25)
    assert (env.scale, env.get_attr("scale")) == (0.25, [0.25])
    assert not hasattr(VecCausalRep(DummyVecEnv([Walker])), "scale")


def test_set_attr_reaches_an_envs_own_attribute_unless_it_is_ambiguous():
    env = VecControlledEffectBonus(DummyVecEnv([Walker] * 2))
    with pytest.raises(ValueError, match="ambiguous"):
        env.set_attr("scale", 1, indices=0)
    env.unwrapped.set_attr("width", 1), env.unwrapped.set_attr("scale", 1)
    env.set_attr("width", 2)
    assert env.get_attr("width") == [2, 2]
    with pytest.raises(ValueError, match="ambiguous"):
        env.set_attr("scale", 2)
