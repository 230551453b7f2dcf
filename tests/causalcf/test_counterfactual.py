"""Actors, objects as slots, counterfactual training, and transfer between tasks."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from effectwrap import (
    CausalRepWrapper,
    freeze,
    load,
    load_actor,
    make,
    save,
    train_counterfactual,
    warm_start,
)
from effectwrap.sb3 import VecCausalRep
from effectwrap.thesis.counterfactual import collect_counterfactuals, predict_counterfactuals

SMALL_BUDGET = {"pairs": 3, "updates": 2, "steps": 4, "progress": False}


@pytest.mark.parametrize("task", ["Pushing", "Picking", "Reaching"])
def test_pretrained_actors_solve_their_tasks(task):
    env, actor = make(task), load_actor(task.lower())
    observation, _ = env.reset()
    for _ in range(150):
        observation, _, _, _, info = env.step(actor(observation))
    assert info["fractional_success"] > 0.8


def test_missing_actor_error_lists_supported_tasks():
    with pytest.raises(ValueError, match="'Pushing', 'Picking', 'Stacking2'"):
        load_actor("Towers")


@pytest.mark.parametrize("wrap", [lambda env: env, CausalRepWrapper])
@pytest.mark.slow
def test_warm_start_matches_actor_and_is_trainable(wrap):
    env, actor = wrap(make("Pushing")), load_actor("Pushing")
    model = warm_start(env, "Pushing", n_steps=64, batch_size=64, seed=0, device="cpu")
    observation, _ = env.reset()
    for _ in range(20):
        observation[56:] = 1
        action = actor(observation)
        np.testing.assert_allclose(
            model.predict(observation, deterministic=True)[0], action, atol=1e-4
        )
        observation = env.step(action)[0]
    weights = model.learn(64).policy.mlp_extractor.policy_net[0].weight.detach().numpy()
    assert not np.array_equal(weights[:, :56], actor.hidden[0].weight.T)


def test_warm_start_rejects_mismatched_task():
    with pytest.raises(ValueError, match=r"make\('Pushing'\)"):
        warm_start(make("Stacking2"), "Pushing")


def get_slots(task):
    env = CausalRepWrapper(make(task))
    observation = env.reset()[0][:-16]
    return observation, env.component.learner.adapter.to_slots(observation)


def test_algorithm_1_pairs_each_block_with_its_goal():
    observation, slots = get_slots("Stacking2")
    assert np.array_equal(slots[1], observation[np.r_[:28, 45:62, 73:84]])
    observation, slots = get_slots("Towers")  # blocks and goals are interleaved
    assert np.array_equal(slots[1], observation[np.r_[:28, 56:84]])


def test_obstacle_slot_has_zero_velocity_and_its_pose_as_goal():
    observation, (obstacle, _) = get_slots("PickAndPlace")
    pose = observation[56:67]
    assert np.array_equal(obstacle, np.r_[observation[:28], pose, np.zeros(6), pose])


def test_paired_segments_share_initial_state_except_goal():
    env = make("Pushing")
    env.reset()
    data = collect_counterfactuals(env, pairs=3, steps=10, progress=False)
    observed, altered = data.observed.features, data.altered.features
    assert observed.shape == altered.shape == (11, 3, 56)
    assert np.array_equal(observed[0, :, :45], altered[0, :, :45])
    assert (observed[0, :, 49:51] != altered[0, :, 49:51]).all()
    assert (observed[-1, :, 1:10] != altered[-1, :, 1:10]).any(1).all()
    assert np.array_equal(altered[-1, :-1], observed[0, 1:])  # the episode continues from D
    assert env.unwrapped.observe()[0] == 1  # the user's env took no step


@pytest.fixture(scope="module")
def trained_env():
    env = CausalRepWrapper(make("Pushing"), frozen=True)
    losses = train_counterfactual(env, pairs=80, updates=200, steps=10, progress=False)
    assert losses["stability"] < 0.3  # chance is 0.6: about half the features are static
    return env


def compute_relative_joint_error(env, data):
    actual = data.altered.features[..., 1:10]
    forecast = predict_counterfactuals(env, data)[..., 1:10]
    return np.square(forecast - actual[1:]).mean() / np.square(actual[0] - actual[1:]).mean()


@pytest.mark.slow
def test_forecast_error_is_below_constant_baseline(trained_env):
    data = collect_counterfactuals(trained_env, pairs=20, steps=10, seed=1, progress=False)
    assert compute_relative_joint_error(trained_env, data) < 0.25
    assert trained_env.component.frozen


def test_forecast_changes_joints_but_not_goal(trained_env):
    data = collect_counterfactuals(trained_env, pairs=5, steps=10, seed=1, progress=False)
    displacement = np.abs(predict_counterfactuals(trained_env, data)[-1] - data.altered.features[0])
    assert displacement[:, 45:].max() == 0
    assert displacement[:, 1:10].mean() > 0.02


def test_representation_transfers_to_more_objects(trained_env, tmp_path):
    save(trained_env, path := tmp_path / "pushing.safetensors")
    env = CausalRepWrapper(make("Stacking2"), checkpoint=path, frozen=True)
    data = collect_counterfactuals(env, pairs=30, steps=10, progress=False)
    assert compute_relative_joint_error(env, data) < 0.8  # copying the first frame gives 1
    towers = CausalRepWrapper(make("Towers"))
    load(towers, path)
    freeze(towers)
    towers.reset()
    assert towers.step(np.zeros(9))[0][-16:].any()
    with pytest.raises(ValueError, match="objects of 56 features"):
        load(CausalRepWrapper(make("Pendulum-v1")), path)


@pytest.mark.parametrize("mode", ["constant", "episode"])
def test_training_with_agent_policy_updates_representation(mode):
    env = VecCausalRep(make_vec_env("effectwrap/Pushing-v0", 2), mode=mode, frozen=True)
    train_counterfactual(env, **SMALL_BUDGET)
    before = env.component.learner.mean_representation.copy()
    train_counterfactual(env, warm_start(env, "Pushing", device="cpu"), **SMALL_BUDGET)
    assert env.component.learner.updates == 4
    assert not np.array_equal(env.component.learner.mean_representation, before)
    representations = env.reset()[:, 56:]
    assert np.array_equal(
        representations[0], env.component.learner.mean_representation * (mode == "constant")
    )


def test_unsupported_envs_and_oversized_requests_are_rejected():
    with pytest.raises(TypeError, match="need a CausalWorld task"):
        train_counterfactual(CausalRepWrapper(make("Pendulum-v1")))
    with pytest.raises(ValueError, match="Wrap it in CausalRepWrapper"):
        train_counterfactual(make("Pushing"))
    scaled = CausalRepWrapper(gym.wrappers.NormalizeObservation(make("Pushing")))
    with pytest.raises(ValueError, match="without your ObservationWrapper"):
        train_counterfactual(scaled)
    with pytest.raises(ValueError, match="exceed 8 GiB"):
        collect_counterfactuals(make("Pushing"), pairs=10**9)
