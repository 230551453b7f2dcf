"""The explicit mode, and automatic detection that depends only on who acts in each env."""

import io
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from effectwrap import (
    CausalRepWrapper,
    CheckpointError,
    ControlledEffectBonus,
    InterventionCurriculum,
    evaluating,
    get_mode,
    load,
    metrics,
    set_mode,
    vector,
)
from effectwrap.sb3 import RepresentationError, VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, make_learner_stack, run_random_steps, snapshot_state

make_forked = partial(SubprocVecEnv, start_method="fork")


def make_stack(continuous=False, **settings):
    return make_learner_stack(Monitor(Walker(continuous)), **settings)


def make_bonus(continuous=False):
    return ControlledEffectBonus(Walker(continuous), FAST_SETTINGS)


def train_agent(env, seed=0):
    return A2C("MlpPolicy", env, 0.01, seed=seed).learn(40)


def roll_out(env, select_action, step_count=20, seed=1):
    """Return the observations and the bonuses of a single env."""
    observations, bonuses = [env.reset(seed=seed)[0]], []
    for _ in range(step_count):
        observation, *_, info = env.step(select_action(observations[-1]))
        observations.append(observation)
        bonuses.append(info.get("intrinsic_reward", 0))
    return np.array(observations), np.array(bonuses)


def make_selector(model):
    return lambda observation: model.predict(observation, deterministic=True)[0]


@pytest.fixture(scope="module")
def agent():
    return train_agent(make_stack())


@pytest.fixture(scope="module")
def expected_observations(agent):
    with evaluating(make_stack(), agent) as env:
        return roll_out(env, make_selector(agent))[0]


STACKS = {
    "VecEnv": lambda: VecCausalRep(VecControlledEffectBonus(DummyVecEnv([Walker]), FAST_SETTINGS)),
    "VectorEnv": lambda: vector.ControlledEffectBonus(SyncVectorEnv([Walker]), FAST_SETTINGS),
    "SubprocVecEnv": lambda: make_forked([make_stack]),
    "AsyncVectorEnv": lambda: AsyncVectorEnv([make_stack], context="fork"),
}


@pytest.mark.parametrize("make_env", STACKS.values(), ids=STACKS)
def test_eval_mode_learns_nothing_and_adds_no_bonus(make_env):
    def sum_rewards():
        env.reset()
        return sum(env.step(np.array([step % 4]))[1].item() for step in range(20))

    env = make_env()
    assert get_mode(env) == "auto"
    set_mode(env, " Eval")
    initial_state = snapshot_state(env)
    assert (get_mode(env), sum_rewards()) == ("eval", 20)
    assert snapshot_state(env) == initial_state
    set_mode(env, "auto")
    assert sum_rewards() > 20 and snapshot_state(env) != initial_state
    env.close()


def test_eval_mode_overrides_learn():
    set_mode(env := make_stack(), "eval")
    initial_state = snapshot_state(env)
    train_agent(env)
    assert snapshot_state(env) == initial_state


def test_train_mode_overrides_predict_and_the_agent_keeps_what_is_learned():
    model = train_agent(make_stack())
    set_mode(env := make_stack(), "train")
    assert roll_out(env, make_selector(model))[1].any()
    assert env.component.learner.transitions == env.env.component.learner.transitions == 60
    model.save(file := io.BytesIO())
    load(restored := make_stack(), A2C.load(file))
    assert snapshot_state(restored) == snapshot_state(env)


def test_invalid_and_mixed_modes_are_rejected():
    with pytest.raises(ValueError, match="mode must be one of 'train', 'eval', 'auto', not 'test'"):
        set_mode(make_bonus(), "test")
    with pytest.raises(ValueError, match="no effectwrap wrapper"):
        set_mode(Walker(), "eval")
    set_mode(inner := make_bonus(), "eval")
    with pytest.raises(ValueError, match=r"modes \['auto', 'eval'\]"):
        get_mode(CausalRepWrapper(inner))


@pytest.mark.parametrize("fails", [False, True])
def test_evaluating_restores_the_mode_and_state(agent, expected_observations, fails):
    run_random_steps(env := make_stack(seed=1), 40)
    set_mode(env, "train")
    initial_state = snapshot_state(env)
    with pytest.raises(KeyError) if fails else np.errstate(), evaluating(env, agent):
        observations, bonuses = roll_out(env, make_selector(agent))
        assert not fails or {}["missing"]
    np.testing.assert_array_equal(observations, expected_observations)
    assert not bonuses.any()
    assert (get_mode(env), snapshot_state(env)) == ("train", initial_state)
    set_mode(env, "auto")
    with pytest.raises(RepresentationError):  # it is still the user's, and so is not replaced
        evaluate_policy(agent, env, 1)


def test_evaluating_another_agent_leaves_the_training_agent_bound(agent):
    model = train_agent(env := make_stack(seed=1))
    with evaluating(env, agent):
        assert env.component.identity == repr(agent.effectwrap_representation)
        assert env.component.identity != repr(model.effectwrap_representation)
    assert env.component.identity == repr(model.effectwrap_representation)
    run_random_steps(env, 10)
    model.learn(5)
    assert env.env.component.learner.transitions == 55


def test_evaluating_a_mismatched_agent_changes_nothing(agent):
    env = make_stack(width=8)
    with pytest.raises(CheckpointError, match="width=16"), evaluating(env, agent):
        pass
    assert get_mode(env) == "auto"


@pytest.mark.parametrize("outer_loop", ["learn", "evaluate_policy"])
def test_controller_inside_another_agents_env_gets_its_representation(
    agent, expected_observations, outer_loop
):
    class OptionEnv(Walker):
        def step(self, action):
            results.append(roll_out(make_stack(), make_selector(agent)))
            return super().step(action)

    results, env = [], CausalRepWrapper(Monitor(OptionEnv(length=2)), FAST_SETTINGS)
    model = A2C("MlpPolicy", env, n_steps=2)
    model.learn(2) if outer_loop == "learn" else evaluate_policy(model, env, 1)
    assert len(results) == 2
    for observations, bonuses in results:
        np.testing.assert_array_equal(observations, expected_observations)
        assert not bonuses.any()


@pytest.mark.parametrize("learns", [False, True])
def test_controller_inside_a_wrapper_gets_its_representation(agent, expected_observations, learns):
    class OptionWrapper(gym.Wrapper):
        def reset(self, **_):
            observations[:] = [self.env.reset(seed=1)[0]]
            return observations[-1], {}

        def step(self, _):
            result = self.env.step(make_selector(agent)(observations[-1]))
            observations.append(result[0])
            return result

    observations, env = [], OptionWrapper(CausalRepWrapper(Walker(), FAST_SETTINGS))
    A2C("MlpPolicy", env).learn(20) if learns else run_random_steps(env, 20)
    np.testing.assert_array_equal(observations, expected_observations)


def test_predict_loop_inside_an_overridden_learn_is_detected():
    class SelfEvaluatingA2C(A2C):
        def learn(self, step_count):
            roll_out(env, make_selector(super().learn(step_count)))
            return self

    env = make_stack()
    model = SelfEvaluatingA2C("MlpPolicy", make_stack()).learn(40)
    assert env.component.identity == repr(model.effectwrap_representation)


def test_evaluating_a_baseline_samples_new_interventions_in_each_block():
    env, masses = InterventionCurriculum(gym.make("Pendulum-v1")), set()
    for _ in range(3):
        with evaluating(env, A2C("MlpPolicy", "Pendulum-v1")):
            masses.add(env.reset()[1]["intervention"]["m"])
    assert len(masses) == 3


def test_env_stepped_during_another_envs_evaluation_keeps_learning(agent):
    (other := make_stack()).reset()
    evaluate_policy(agent, make_stack(), 1, callback=lambda *_: other.step(0))
    assert other.component.learner.transitions == 25


def test_teacher_that_predicts_during_learn_changes_nothing(agent):
    class TeacherCallback(BaseCallback):
        def _on_step(self):
            agent.predict(self.locals["new_obs"])
            return True

    train_agent(control := make_stack(seed=1))
    A2C("MlpPolicy", env := make_stack(seed=1), 0.01, seed=0).learn(40, TeacherCallback())
    assert env.component.learner.transitions == control.component.learner.transitions == 40


@pytest.fixture(scope="module")
def teachers():
    return {continuous: train_agent(make_bonus(continuous)) for continuous in (False, True)}


@given(st.booleans(), st.integers(1, 30), st.integers(0, 99))
def test_discarded_predictions_leave_the_bonus_on(teachers, continuous, period, seed):
    def select_action(observation):
        if env.unwrapped.t % period == 0:
            teachers[continuous].predict(observation, deterministic=True)
        return env.action_space.sample()

    (env := make_bonus(continuous)).action_space.seed(seed)
    roll_out(env, select_action, 60)
    # A discrete action can equal the prediction by chance, until the first that differs.
    assert env.component.learner.transitions >= (60 if continuous else 54)


def test_discarded_predictions_on_other_observations_change_nothing(agent):
    def select_action(observation):
        agent.predict(env.observation_space.sample())
        return env.action_space.sample()

    (env := make_learner_stack(Walker())).action_space.seed(0)
    roll_out(env, select_action, 60)
    assert env.component.learner.transitions == 60


def test_repeated_and_random_actions_count_as_evaluation(teachers):
    def select_action(observation):
        if env.unwrapped.t % 4 == 0:
            actions.append(teachers[True].predict(observation)[0])
        return env.action_space.sample() if env.unwrapped.t % 4 == 3 else actions[-1]

    env, actions = make_bonus(continuous=True), []
    assert not roll_out(env, select_action)[1].any()


@pytest.mark.parametrize("continuous", [False, True])
def test_transformed_observations_give_the_representation_or_an_error(continuous):
    model, env = train_agent(make_stack(continuous)), make_stack(continuous)
    select_action = lambda observation: make_selector(model)(observation / 2 + 1)  # noqa: E731
    if continuous:
        roll_out(env, select_action)
        assert env.component.identity == repr(model.effectwrap_representation)
    else:
        with pytest.raises(RepresentationError, match="evaluating"):
            roll_out(env, select_action)


DIRECT_CALLS = {
    "forward": lambda policy, batch: policy(batch, deterministic=True)[0],
    "distribution": lambda policy, batch: policy.get_distribution(batch).mode(),
}


@pytest.mark.parametrize("call", DIRECT_CALLS.values(), ids=DIRECT_CALLS)
def test_direct_call_needs_the_agents_representation(agent, expected_observations, call):
    def select_action(observation):
        return call(agent.policy, torch.as_tensor(observation)[None]).item()

    with pytest.raises(RepresentationError, match=r"effectwrap.evaluating\(env, model\)"):
        roll_out(make_stack(), select_action)
    load(env := make_stack(), agent)
    np.testing.assert_array_equal(roll_out(env, select_action)[0], expected_observations)


@pytest.mark.parametrize("is_dict", [False, True])
def test_direct_call_is_detected_through_outer_wrappers(is_dict):
    def make_env():
        name = "FrozenLake-v1" if is_dict else "CartPole-v1"
        venv = VecCausalRep(DummyVecEnv([partial(gym.make, name)] * 2), FAST_SETTINGS)
        return (
            VecNormalize(venv, norm_obs_keys=["causal_rep"]) if is_dict else VecFrameStack(venv, 2)
        )

    model = A2C("MultiInputPolicy" if is_dict else "MlpPolicy", make_env()).learn(60)
    observations = (env := make_env()).reset()
    with pytest.raises(RepresentationError):
        for _ in range(10):
            actions = model.policy(model.policy.obs_to_tensor(observations)[0])[0]
            observations = env.step(actions.numpy())[0]


@pytest.mark.parametrize("make_env", [make_stack, lambda: make_forked([make_stack])])
def test_model_trained_by_a_custom_loop_saves_its_envs_state(make_env):
    model = PPO("MlpPolicy", env := make_env())
    observations = model.env.reset()
    for _ in range(40):
        observations = model.env.step(model.predict(observations)[0])[0]
    model.save(file := io.BytesIO())
    PPO.load(file, restored := make_stack())
    assert snapshot_state(restored) == snapshot_state(env)
    assert metrics(restored)["causalcf_updates"] > 0
    env.close()


def test_detection_runs_once_per_step_for_any_number_of_envs(monkeypatch):
    from effectwrap.sb3.mode import detector

    env = DummyVecEnv([lambda: InterventionCurriculum(gym.make("CartPole-v1"))] * 32)
    model, calls, find_loop = A2C("MlpPolicy", env).learn(1), [], detector.find_loop
    monkeypatch.setattr(detector, "find_loop", lambda env: calls.append(env) or find_loop(env))
    env.step(model.predict(env.reset())[0])
    assert calls == [env, env]


def test_saved_vec_normalize_contains_nothing_of_effectwrap():
    (env := VecNormalize(DummyVecEnv([make_stack]))).reset()
    assert b"effectwrap" not in pickle.dumps(env)
