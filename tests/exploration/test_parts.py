"""The choice of novelty, blame and keys; hindsight replay; and reuse on a new task."""

import io
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3 import A2C, DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import ControlledEffectBonus, freeze, load, metrics, save, vector
from effectwrap.exploration.novelty.latent import LatentNovelty
from effectwrap.sb3 import VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, run_random_steps, snapshot_state


class CellCounts:
    def __init__(self):
        self.counts, self.episode_count = np.zeros(8), 0

    def start_episodes(self, envs):
        self.episode_count += len(envs)

    def compute_novelty(self, step, learn):
        cells = step.controlled[:, 0].astype(int) % 8
        np.add.at(self.counts, cells, learn)
        return step.mask.any(1) / np.sqrt(1 + self.counts[cells])

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, arrays):
        self.counts = arrays["counts"]


class PositionBlame:
    def compute_blame(self, before, actions, after, learn):
        return np.broadcast_to([True, True, False, False], after.shape)


NOVELTIES = {"counts": "counts", "latent": "latent", "rnd": "rnd", "custom": CellCounts}
BLAMES = {"cen": "cen", "none": "none", "custom": PositionBlame}


def make_bonus(novelty="counts", blame="cen", env=None, wrap=ControlledEffectBonus, **options):
    novelty, blame = (part() if callable(part) else part for part in (novelty, blame))
    return wrap(
        env or Walker(), FAST_SETTINGS, novelty=novelty, blame=blame, record=True, **options
    )


def collect_novelties(env, step_count=30):
    return [step[-1]["novelty"] for step in run_random_steps(env, step_count, seed=1)]


@pytest.mark.parametrize("novelty", NOVELTIES.values(), ids=NOVELTIES)
@pytest.mark.parametrize("blame", BLAMES.values(), ids=BLAMES)
def test_every_pair_adds_a_bonus_and_is_restored_with_the_agent(novelty, blame):
    model = A2C("MlpPolicy", env := make_bonus(novelty, blame), seed=0).learn(100)
    model.save(file := io.BytesIO())
    A2C.load(file, restored := make_bonus(novelty, blame))
    assert snapshot_state(restored)["cen"][0][1] == (saved := snapshot_state(env))["cen"][0][1]
    freeze(env), freeze(restored)
    assert collect_novelties(restored) == collect_novelties(env)
    assert snapshot_state(env) == saved
    assert metrics(env)["cen_novelty"] > 0


@pytest.mark.parametrize(
    ("wrap", "vector_env"),
    [(VecControlledEffectBonus, DummyVecEnv), (vector.ControlledEffectBonus, SyncVectorEnv)],
)
def test_custom_parts_work_in_the_vector_forms(wrap, vector_env):
    env = make_bonus(counts := CellCounts(), PositionBlame, vector_env([Walker] * 3), wrap)
    env.reset()
    assert (env.step(np.zeros(3, int))[1] > 0).all()
    assert (counts.episode_count, counts.counts[1]) == (3, 3)


def test_custom_blame_is_the_recorded_mask():
    masks = [step[-1]["blame"] for step in run_random_steps(make_bonus(blame=PositionBlame), 20)]
    assert np.any(masks, 0).tolist() == [True, True, False, False]


def test_rnd_with_blame_ignores_noise_and_favors_new_states():
    def compute_novelties(blame):
        env = make_bonus("rnd", blame, Walker(length=2), warmup_updates=300, width=32)
        run_random_steps(env, 1500)
        freeze(env)
        episodes = []
        for seed in range(20):
            env.reset(seed=seed)
            episodes.append([env.step(0)[-1]["novelty"] for _ in range(6)])
        return np.mean(episodes, 0)

    blamed, unblamed = compute_novelties(PositionBlame), compute_novelties("none")
    assert blamed[-1] > 20 * blamed[0]
    assert unblamed[0] > 2 * blamed[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"novelty": "icm"}, "novelty must be one of 'counts', 'latent', 'rnd'"),
        ({"novelty": CellCounts}, "an instance with the method compute_novelty"),
        ({"blame": None}, "blame must be one of"),
        ({"keys": "position"}, "keys has 'position'.*not a Dict"),
    ],
)
def test_invalid_part_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        ControlledEffectBonus(Walker(), **options)


@pytest.mark.parametrize("result", [[-1.0], [np.nan], 1.0, [1.0, 1.0]])
def test_invalid_novelty_value_is_rejected(result):
    (novelty := CellCounts()).compute_novelty = lambda *_: result
    with pytest.raises(ValueError, match="expected 1 finite, non-negative"):
        run_random_steps(make_bonus(novelty), 1)


def test_latent_has_a_fixed_size_and_separates_actions():
    run_random_steps(env := make_bonus(warmup_updates=300, width=32), 1500)
    before, afters = np.zeros(4), [np.array([step, 0, 1, 1.0]) for step in (1, -1)]
    latents = env.explain([before] * 2, [0, 1], afters).latent
    np.testing.assert_allclose(env.explain(before, 0, afters[0]).latent, latents[0], atol=1e-5)
    assert latents.shape == (2, 32) and np.linalg.norm(latents[0] - latents[1]) > 1
    assert not env.explain(before, 0, before).latent.any()


def test_latent_novelty_matches_the_closed_form():
    novelty = LatentNovelty()
    steps = (SimpleNamespace(envs=[0], latents=np.array([[value]])) for value in (0.0, 2.0))
    # One neighbor, at exactly the mean distance.
    expected = [0, 1 / (np.sqrt(1e-4 / (1 - 0.008 + 1e-4)) + 1e-3)]
    assert [novelty.compute_novelty(step, True)[0] for step in steps] == pytest.approx(expected)


def test_clear_counts_keeps_cen_and_makes_visited_states_new(tmp_path):
    run_random_steps(env := make_bonus(env=Walker(length=3)), 300)
    weights, visited = snapshot_state(env)["cen"][0][1], max(collect_novelties(env, 3))
    env.clear_counts()
    arrays = snapshot_state(env)["cen"][0][1]
    assert all(arrays[name] == weights[name] for name in weights if name.startswith("network"))
    assert max(collect_novelties(env, 3)) == 1 > 2 * visited
    save(env, tmp_path / "counts")
    load(other := make_bonus("rnd"), tmp_path / "counts")
    assert metrics(other)["cen_updates"] == metrics(env)["cen_updates"]


def make_goal_env():
    return gym.wrappers.TimeLimit(BitFlippingEnv(6), 6)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [(None, {"achieved_goal", "observation"}), ("achieved_goal", {"achieved_goal"})],
)
def test_keys_select_what_is_blamed(keys, expected):
    env = make_bonus(blame="none", env=make_goal_env(), keys=keys)
    masks = run_random_steps(env, 1)[0][-1]["blame"]
    assert masks.keys() == env.observation_space.keys()
    assert {key for key, mask in masks.items() if mask.any()} == expected
    assert "desired_goal" not in env.component.layout.describe()


def test_change_to_the_background_value_is_novel_before_cen_is_trained():
    env = ControlledEffectBonus(make_goal_env(), record=True)
    for seed in range(10):
        env.reset(seed=seed)
        assert env.step(0)[-1]["novelty"] > 0


def test_checkpoint_brings_its_keys(tmp_path):
    keys = list(make_goal_env().observation_space)
    run_random_steps(source := make_bonus(env=make_goal_env(), keys=keys), 40)
    save(source, tmp_path / "all")
    env = make_bonus(env=make_goal_env(), checkpoint=tmp_path / "all")
    assert snapshot_state(env) == snapshot_state(source)


@pytest.mark.parametrize("scale", [None, 0.1])
def test_hindsight_replay_keeps_each_transitions_bonus(scale):
    env = make_bonus(env=make_goal_env(), scale=scale, task_weight=2, max_bonus=5)
    options = {"learning_starts": 50, "buffer_size": 200, "batch_size": 8}
    model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **options).learn(100)
    buffer, indices = model.replay_buffer, (np.arange(90), np.zeros(90, int))
    samples = buffer._get_virtual_samples(*indices)
    goals = (samples.next_observations[key] for key in ("achieved_goal", "desired_goal"))
    task_rewards = -2.0 * (next(goals) != next(goals)).any(1).numpy()
    bonuses = [info["intrinsic_reward"] for info in buffer.infos[indices]]
    np.testing.assert_allclose(samples.rewards[:, 0], task_rewards + bonuses, atol=1e-6)
    assert np.mean(np.array(bonuses) > 0) > 0.3 and (task_rewards == 0).any()
    real_rewards = [2 * info["extrinsic_reward"] for info in buffer.infos[indices]]
    np.testing.assert_allclose(buffer.rewards[indices], np.add(real_rewards, bonuses), atol=1e-6)
