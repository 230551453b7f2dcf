"""Public signatures, docstrings and file names."""

import inspect
from dataclasses import fields

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import SubprocVecEnv

import effectwrap
import effectwrap.evaluation
from effectwrap import CausalRepWrapper, ControlledEffectBonus, load, make, metrics, save

MODULES = effectwrap, effectwrap.sb3, effectwrap.vector, effectwrap.evaluation
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        (effectwrap.BonusSettings, ("Bonus", "fit_cen")),
        (effectwrap.RepresentationSettings, ("CausalRep",)),
        (effectwrap.AdaptiveSettings, ("AdaptiveCurriculum",)),
        (effectwrap.PathSettings, ("PathCurriculum",)),
    ],
)
def test_signatures_list_every_setting_with_its_default(settings, names):
    defaults = {field.name: field.default for field in fields(settings)}
    entry_points = [x for x in PUBLIC if x is not settings and any(n in x.__name__ for n in names)]
    assert len(entry_points) >= 3
    for entry_point in entry_points:
        parameters = inspect.signature(entry_point).parameters
        assert {name: parameters[name].default for name in defaults} == defaults


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC)))
def test_public_function_docstring_has_an_example(function):
    assert "Examples:" in function.__doc__


@pytest.mark.parametrize("name", ["run1", "rate_0.001"])
@pytest.mark.parametrize("checkpoint_first", [True, False])
def test_checkpoint_and_sb3_file_may_share_a_name(name, checkpoint_first, tmp_path):
    env = CausalRepWrapper(make("CartPole-v1"))
    model, path = A2C("MlpPolicy", env).learn(40), tmp_path / name
    for write in (lambda: save(env, path), lambda: model.save(path))[
        :: 1 if checkpoint_first else -1
    ]:
        write()
    load(other := CausalRepWrapper(make("CartPole-v1")), path)
    assert metrics(other)["causalcf_updates"] == metrics(env)["causalcf_updates"] > 0
    assert A2C.load(path).num_timesteps == 40


def test_one_learner_per_subprocess_warns():
    envs = SubprocVecEnv([lambda: ControlledEffectBonus(make("CartPole-v1"))] * 2, "fork")
    with pytest.warns(UserWarning, match="Each of these envs trains a ControlledEffectBonus"):
        envs.reset()
    envs.close()
