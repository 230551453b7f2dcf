"""Evaluation runs on exact copies of the task, and never modifies the original."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pybullet
import pytest
from gymnasium.utils import EzPickle
from gymnasium.wrappers import (
    FrameStackObservation,
    NormalizeObservation,
    NormalizeReward,
    RescaleAction,
    TransformReward,
)
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from effectwrap import (
    CausalRepWrapper,
    ControlledEffectBonus,
    InterventionCurriculum,
    Protocol,
    Stage,
    StandalonePolicy,
    Variable,
    evaluate_protocols,
    make,
    sweep,
)
from effectwrap.sb3 import VecCausalRep
from tests.toys import FAST_SETTINGS, Counter, Walker, run_random_steps

make_pendulum = partial(make, "Pendulum-v1", max_episode_steps=12)


def follow_velocity(observation):
    return observation[2:3].clip(-2, 2)


def score_protocol(task, protocol="none", policy=follow_velocity, **options):
    results = evaluate_protocols(
        policy, task, protocols=protocol, episodes=2, progress=False, **options
    )
    (score,) = results.values()
    return score


class ObservationBias(gym.ObservationWrapper):
    bias = 0.0

    def observation(self, observation):
        return observation + self.bias


@pytest.mark.parametrize("jobs", [1, 2])
def test_apply_closure_modifies_the_copy_and_not_the_original(jobs):
    def build_env():
        wrapper = ObservationBias(make_pendulum())
        apply = lambda _, value: setattr(wrapper, "bias", value)  # noqa: E731
        return InterventionCurriculum(
            wrapper, variables=Variable("bias", (0, 1), (5, 9), apply, default=0)
        )

    env = build_env()
    score = score_protocol(env, "bias B", jobs=jobs)
    assert score == score_protocol(build_env, "bias B") == score_protocol(lambda: env, "bias B")
    assert score.returns != score_protocol(make_pendulum, Protocol("bias B")).returns
    assert env.env.bias == 0 and not env.component.frozen


def test_apply_function_with_no_reference_to_the_env_is_not_copied():
    recorded = []
    spy = Variable("spy", (0, 1), apply=lambda _, value: recorded.append(value), when="after")
    score = score_protocol(InterventionCurriculum(make_pendulum(), variables=spy), "spy A")
    assert recorded == [values["spy"] for values in score.values]


def test_mujoco_model_views_are_rebound_to_the_copy():
    def build_env():
        env = gym.make("Hopper-v5", max_episode_steps=10)
        torso, gears = env.unwrapped.model.body("torso"), env.unwrapped.model.actuator_gear[:, 0]
        weight = Variable("weight", (9, 20), apply=lambda _, value: torso.mass.fill(value))
        gear = Variable("gear", (10, 20), apply=lambda _, value: gears.fill(value))
        return InterventionCurriculum(env, variables=[weight, gear])

    env, constant_policy = build_env(), lambda _: np.ones(3)
    expected = score_protocol(build_env, "all A", constant_policy)
    assert score_protocol(env, "all A", constant_policy) == expected
    assert env.unwrapped.model.actuator_gear[0, 0] == 200 and env.unwrapped.model.body_mass[1] < 4


def test_modified_attribute_is_copied_while_an_intervention_is_active():
    def set_mass(env):
        env.unwrapped.m = 3.0
        return env

    (intervened_env := InterventionCurriculum(make_pendulum())).reset(seed=0)
    for protocol in ("none", Protocol("late", "m", step=5)):
        expected = score_protocol(lambda: set_mass(make_pendulum()), protocol)
        assert score_protocol(set_mass(intervened_env), protocol) == expected


class EzPickleWalker(Walker, EzPickle):
    def __init__(self):
        Walker.__init__(self)
        EzPickle.__init__(self)


GLOBAL_ENV = ObservationBias(make_pendulum())


def set_global_bias(_, value):
    GLOBAL_ENV.bias = value


def test_uncopyable_env_is_rejected():
    assert score_protocol(EzPickleWalker(), policy=lambda _: 0).mean == 25
    modified_env, locked_env = EzPickleWalker(), make_pendulum()
    modified_env.length, locked_env.lock = 3, threading.Lock()
    global_reference_env = InterventionCurriculum(
        GLOBAL_ENV, variables=Variable("x", (0, 1), apply=set_global_bias)
    )
    for env, cause in (
        (modified_env, "length has changed"),
        (locked_env, "lock"),
        (global_reference_env, "global"),
    ):
        with pytest.raises(ValueError, match=f"{cause}.*Pass a function"):
            score_protocol(env)


def test_protocol_keeps_mid_episode_stages_and_replaces_reset_stages():
    stages = [Stage("l"), Stage(Variable("g", (0, 0)), step=5, duration=2)]
    score = score_protocol(InterventionCurriculum(make_pendulum(), stages), "m A")
    assert [set(values) for values in score.values] == [{"m", "g"}] * 2
    assert score.changes == (((5, {"g": 0}), (7, {"g": 10})),) * 2


def test_evaluation_reports_task_returns_and_freezes_normalization(tmp_path):
    def double_rewards(env):
        return TransformReward(env, lambda reward: 2 * reward)

    bonus = ControlledEffectBonus(
        Monitor(make_pendulum(), str(tmp_path)), FAST_SETTINGS, scale=9, task_weight=0
    )
    run_random_steps(env := NormalizeObservation(NormalizeReward(double_rewards(bonus))), 100)
    mean, std = env.obs_rms.mean, np.sqrt(env.obs_rms.var + env.epsilon)
    log = (tmp_path / "monitor.csv").read_text()
    expected = score_protocol(
        double_rewards(make_pendulum()), policy=lambda o: follow_velocity((o - mean) / std)
    )
    assert score_protocol(env).returns == pytest.approx(expected.returns, rel=1e-4)
    assert (tmp_path / "monitor.csv").read_text() == log


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_agent_loaded_without_its_vec_normalize_is_rejected(algorithm, tmp_path):
    options = {"n_steps": 64} if algorithm is PPO else {}
    env = VecNormalize(make_vec_env(make_pendulum, 4))
    algorithm("MlpPolicy", env, seed=0, **options).learn(40).save(tmp_path / "agent")
    loaded = algorithm.load(tmp_path / "agent")
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        score_protocol(make_pendulum, policy=loaded)
    assert np.isfinite(
        score_protocol(make_pendulum, policy=algorithm.load(tmp_path / "agent", env)).mean
    )


def test_saved_agent_restores_its_frame_stack_and_normalization(tmp_path):
    env = VecNormalize(VecCausalRep(VecFrameStack(make_vec_env(make_pendulum), 2), FAST_SETTINGS))
    (model := PPO("MlpPolicy", env, n_steps=64, seed=0).learn(64)).save(tmp_path / "agent")
    policies = model, PPO.load(tmp_path / "agent"), StandalonePolicy(model)
    first, *others = (
        score_protocol(make_pendulum, "action_delay B", policy) for policy in policies
    )
    assert others == [first] * 2


def test_observation_noise_is_applied_inside_the_representation_wrapper():
    run_random_steps(env := CausalRepWrapper(make_pendulum(), FAST_SETTINGS), 60)
    reference_env = CausalRepWrapper(InterventionCurriculum(make_pendulum()), FAST_SETTINGS)
    protocol, policy = "observation_noise B", lambda observation: observation[5:6]
    assert score_protocol(env, protocol, policy) == score_protocol(
        reference_env, protocol, policy, trained=env
    )


def test_workers_can_build_an_env_id_registered_by_the_caller():
    gym.register("Short-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=5)
    assert score_protocol("Short-v0", "m A", jobs=2) == score_protocol("Short-v0", "m A")
    del gym.registry["Short-v0"]


@pytest.mark.parametrize("address", ["local", " Local", "auto"])
def test_local_address_starts_no_cluster(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started."))
    assert score_protocol(make_pendulum, address=address) == score_protocol(make_pendulum)


class Experiment:
    def __init__(self):
        self.env = make_pendulum()
        self.torque = Variable(
            "torque", (0.1, 2), apply=lambda _, value: self.set_max_torque(value)
        )

    def set_max_torque(self, value):
        self.env.unwrapped.max_torque = value


@pytest.mark.parametrize("declared_in", ["task", "argument"])
def test_apply_function_with_an_indirect_env_reference_modifies_the_copy(declared_in):
    experiment, options = Experiment(), {"points": 2, "episodes": 2, "progress": False}
    task, variable = experiment.env, experiment.torque
    if declared_in == "task":
        task, variable = InterventionCurriculum(task, variables=[variable]), "torque"
    actual = sweep(follow_velocity, task, variable, **options).means
    expected = sweep(
        follow_velocity, make_pendulum, Variable("max_torque", (0.1, 2)), **options
    ).means
    np.testing.assert_array_equal(actual, expected)
    assert expected[0] != expected[1]
    assert experiment.env.unwrapped.max_torque == 2


def test_protocol_samples_from_the_ranges_declared_in_task_stages():
    task = InterventionCurriculum(make_pendulum(), Stage(Variable("m", (7, 8), (9, 10))))
    assert all(7 <= values["m"] <= 8 for values in score_protocol(task, "m A").values)
    assert all(9 <= values["m"] <= 10 for values in score_protocol(task, "m B").values)


def test_swept_variable_is_not_resampled_by_task_stages():
    task = InterventionCurriculum(make_pendulum(), Stage("m", repeat=2))
    means = [
        sweep(follow_velocity, t, {"m": [3]}, episodes=2, progress=False).means
        for t in (task, make_pendulum)
    ]
    np.testing.assert_array_equal(*means)


def test_intervention_is_recorded_when_an_outer_wrapper_drops_info():
    task = MaxAndSkipEnv(InterventionCurriculum(make_pendulum()), skip=4)
    score = score_protocol(task, Protocol("late", "m", "B", step=5))
    assert [[step for step, _ in changes] for changes in score.changes] == [[1], [1]]


def test_observation_noise_is_added_once_per_frame():
    recorded = []
    task = FrameStackObservation(make_pendulum(), 2)
    score_protocol(
        task, "observation_noise B", lambda frames: recorded.append(frames) or np.zeros(1)
    )
    np.testing.assert_array_equal(recorded[1][1], recorded[2][0])


def test_task_without_the_training_action_wrapper_is_rejected():
    model = PPO("MlpPolicy", RescaleAction(make_pendulum(), np.float32(-1), np.float32(1)))
    with pytest.raises(ValueError, match="RescaleAction"):
        score_protocol(make_pendulum, policy=model)


class BulletCounter(Counter):
    def __init__(self):
        super().__init__()
        self.client_id = pybullet.connect(pybullet.DIRECT)

    def close(self):
        pybullet.disconnect(self.client_id)


def test_env_with_a_pybullet_connection_needs_a_function():
    evaluate = partial(
        evaluate_protocols, lambda _: 0, protocols=["none"], episodes=1, progress=False
    )
    with pytest.raises(ValueError, match=r"PyBullet\. Pass a function"):
        evaluate(env := BulletCounter())
    assert evaluate(BulletCounter)["none"].mean == 3
    assert pybullet.isConnected(env.client_id)
    env.close()
