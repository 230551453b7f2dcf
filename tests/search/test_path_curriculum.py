"""`PathCurriculum`: where episodes start, what they earn, and what is logged."""

import io
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import shimmy
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from benchmarks.exploration.variants import DeepSea
from effectwrap import (
    CausalRepWrapper,
    ControlledEffectBonus,
    InterventionCurriculum,
    PathCurriculum,
    make,
    metrics,
    search_states,
    set_mode,
    vector,
)
from effectwrap.sb3 import EffectCallback, VecControlledEffectBonus, VecPathCurriculum
from tests.search.helpers import Ledge
from tests.toys import FAST_SETTINGS

LENGTH = 20


def make_ledge(max_steps=60, **options):
    return TimeLimit(Ledge(LENGTH, **options), max_steps)


@pytest.fixture(scope="module")
def archive():
    archive = search_states(make_ledge(), 6000, cells=lambda x: x[:2], progress=False)
    assert archive.best_paths[0].actions.tolist() == [1] * LENGTH
    return archive


def run_episode(env, policy):
    observation, info = env.reset()
    start, rewards, ends = round(4 * observation[0]), [], [False]
    while not any(ends):
        observation, reward, *ends, info = env.step(policy(round(4 * observation[0])))
        rewards.append(reward)
    return start, rewards, info


def test_restarts_earn_progress_and_are_marked(archive):
    env = PathCurriculum(make_ledge(), archive)
    episodes = [run_episode(env, lambda _: 1) for _ in range(40)]
    assert len({start for start, *_ in episodes}) > 8
    for start, rewards, info in episodes:
        assert len(rewards) == LENGTH - start
        assert sum(rewards) == pytest.approx(1 + 0.1 * (LENGTH - start))
        assert info["extrinsic_reward"] == 5
        expected = {"restarted_episode"} if info["is_restarted"] else {"episode", "is_success"}
        assert info.keys() & {"restarted_episode", "episode", "is_success"} == expected
    true_steps = sum(len(rewards) for _, rewards, info in episodes if not info["is_restarted"])
    assert true_steps / sum(len(x[1]) for x in episodes) == pytest.approx(0.1, abs=0.05)


def test_pacing_earns_progress_once_and_is_truncated(archive):
    set_mode(
        env := PathCurriculum(make_ledge(), archive, true_start_fraction=0, timeout=9), "train"
    )
    actions = iter([1, 0] * 99)
    _, rewards, info = run_episode(env, lambda _: next(actions))
    assert rewards == pytest.approx([0.1] + [0] * 9)
    assert info["restarted_episode"]["l"] == 10


def test_episodes_start_before_where_the_agent_fails(archive):
    env = PathCurriculum(make_ledge(), archive, true_start_fraction=0)
    starts = [run_episode(env, lambda x: 2 if x == 9 else 1)[0] for _ in range(900)][600:]
    assert env.component.failure_rates.argmax() == 9
    assert np.mean([start <= 9 for start in starts]) > 0.86  # 0.83 for equal failure rates


def test_lost_life_ends_only_a_restarted_episode():
    archive = search_states(Ledge(6, lives=3), 2000, progress=False)
    env = PathCurriculum(Ledge(6, lives=3), archive)
    assert [len(run_episode(env, lambda _: 2)[1]) for _ in range(2)] == [12, 4]


def test_restart_keeps_the_envs_own_noise_and_settings(archive):
    set_mode(env := PathCurriculum(make_ledge(7), archive, true_start_fraction=0), "train")
    assert len({(env.reset(), env.step(0)[0][2])[1] for _ in range(50)}) == 50
    set_mode(env, "eval")
    start, rewards, _ = run_episode(env, lambda _: 1)
    assert (start, rewards) == (0, [0] * 7)


def test_attribute_that_is_assigned_during_a_restart_is_kept(archive):
    set_mode(env := PathCurriculum(make_ledge(), archive, true_start_fraction=0), "train")
    assert env.reset()[1]["is_restarted"]
    env.set_wrapper_attr("goal_reward", 9.0)
    set_mode(env, "eval")
    assert run_episode(env, lambda _: 1)[1][-1] == 9


def test_env_can_be_copied_during_a_restart(archive):
    set_mode(env := PathCurriculum(make_ledge(), archive, true_start_fraction=0), "train")
    env.reset()
    set_mode(copy := pickle.loads(pickle.dumps(env)), "eval")
    assert run_episode(copy, lambda _: 1)[1] == [0] * (LENGTH - 1) + [5]


STACKS = {
    "single": lambda make_env, archive: PathCurriculum(make_env(), archive),
    "inner monitor": lambda make_env, archive: PathCurriculum(Monitor(make_env()), archive),
    "bonus and representation": lambda make_env, archive: CausalRepWrapper(
        ControlledEffectBonus(PathCurriculum(make_env(), archive), FAST_SETTINGS), FAST_SETTINGS
    ),
    "vec": lambda make_env, archive: VecPathCurriculum(DummyVecEnv([make_env] * 2), archive),
    "vec, inner VecMonitor and bonus": lambda make_env, archive: VecPathCurriculum(
        VecControlledEffectBonus(VecMonitor(DummyVecEnv([make_env] * 2)), FAST_SETTINGS), archive
    ),
    "workers": lambda make_env, archive: VecMonitor(
        VecControlledEffectBonus(
            VecPathCurriculum(
                SubprocVecEnv([lambda: PathCurriculum(make_env(), archive)] * 2, "fork"), archive
            ),
            FAST_SETTINGS,
        )
    ),
}


class RightOnly(gym.ActionWrapper):
    def action(self, action):
        return 1


@pytest.mark.parametrize("name", STACKS)
def test_logs_and_evaluations_see_only_true_starts_and_task_rewards(name):
    def make_env():
        return RightOnly(make_ledge())

    archive = search_states(make_env, 200, progress=False)
    model = A2C("MlpPolicy", env := STACKS[name](make_env, archive), seed=0)
    evaluation = EvalCallback(STACKS[name](make_env, archive), eval_freq=150, verbose=0, warn=False)
    model.learn(400, [EffectCallback(), evaluation])
    assert {(x["r"], x["l"]) for x in model.ep_info_buffer} == {(5, LENGTH)}
    assert len(model.ep_info_buffer) == len(model.ep_success_buffer) < 400 / LENGTH / 2
    assert metrics(env)["path_restarted_return"] == evaluation.last_mean_reward == 5
    results = evaluate_policy(model, model.get_env(), 6, return_episode_rewards=True, warn=False)
    assert results == ([5] * 6, [LENGTH] * 6)
    env.close(), evaluation.eval_env.close()


@pytest.mark.parametrize("is_inner", [False, True])
def test_monitor_file_has_only_true_starts(archive, is_inner, tmp_path):
    monitor, curriculum = (
        partial(Monitor, filename=str(tmp_path)),
        partial(PathCurriculum, archive=archive),
    )
    env = curriculum(monitor(make_ledge())) if is_inner else monitor(curriculum(make_ledge()))
    true_count = sum(not run_episode(env, lambda _: 1)[2]["is_restarted"] for _ in range(20))
    assert load_results(str(tmp_path))[["r", "l"]].values.tolist() == [[5, LENGTH]] * true_count


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_form_logs_only_true_starts(archive, mode):
    envs = vector.PathCurriculum(SyncVectorEnv([make_ledge] * 3, autoreset_mode=mode), archive)
    (envs := gym.wrappers.vector.RecordEpisodeStatistics(envs)).reset(seed=0)
    rewards = [envs.step(np.ones(3, int))[1] for _ in range(300)]
    assert np.count_nonzero(np.greater(rewards, 1)) > 3 * len(envs.return_queue) > 9
    assert (set(envs.return_queue), set(envs.length_queue)) == ({5}, {LENGTH})


def test_predict_loop_after_training_has_true_starts(archive):
    model = A2C("MlpPolicy", env := PathCurriculum(make_ledge(), archive), seed=0).learn(200)
    for _ in range(5):
        observation, info = env.reset()
        assert not info["is_restarted"]
        for _ in range(3):
            observation, reward, *_ = env.step(model.predict(observation)[0])
            assert reward == 0


def test_agent_resumes_its_failure_rates(archive):
    model = A2C("MlpPolicy", env := PathCurriculum(make_ledge(), archive), seed=0).learn(300)
    model.save(file := io.BytesIO())
    A2C.load(file, resumed := PathCurriculum(make_ledge(), archive))
    assert env.component.failure_rates.min() < 1
    np.testing.assert_array_equal(resumed.component.failure_rates, env.component.failure_rates)


@pytest.mark.slow
def test_ppo_solves_deep_sea_along_the_path():
    archive = search_states(DeepSea(16), 4000, progress=False)
    env = VecPathCurriculum(DummyVecEnv([partial(DeepSea, 16)] * 8), archive)
    model = PPO("MlpPolicy", env, 3e-3, n_steps=32, batch_size=256, n_epochs=4, seed=0).learn(9000)
    assert evaluate_policy(model, DeepSea(16), 1, warn=False)[0] == pytest.approx(0.99)


def test_atari_restarts_keep_sticky_actions():
    archive = search_states(make("ALE/SpaceInvaders-v5"), 600, progress=False)
    env = PathCurriculum(make("ALE/SpaceInvaders-v5"), archive, true_start_fraction=0)
    set_mode(env, "train")
    _, info = env.reset()
    assert (info["is_restarted"], info["lives"]) == (True, env.unwrapped.ale.lives())
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    frames = [env.step(0)[0] for _ in range(2)]
    np.testing.assert_array_equal(frames[0][1:], frames[1][:-1])


@pytest.mark.filterwarnings("ignore")
def test_dm_control_restarts_keep_its_random_starts():
    def make_env():
        return gym.wrappers.FlattenObservation(gym.make("dm_control/cartpole-balance-v0"))

    gym.register_envs(shimmy)
    env = PathCurriculum(
        make_env(), search_states(make_env, 200, progress=False), true_start_fraction=0
    )
    starts = set()
    for _ in range(3):
        set_mode(env, "train")
        assert env.reset()[1]["is_restarted"]
        set_mode(env, "eval")
        starts.add(env.reset()[0].tobytes())
    assert len(starts) == 3


def test_passes_the_env_checker(archive):
    check_env(env := PathCurriculum(make_ledge(), archive), warn=False)
    assert not env.reset(seed=0)[1]["is_restarted"]


def test_misuse_is_rejected(archive):
    with pytest.raises(ValueError, match=r"ControlledEffectBonus\(PathCurriculum"):
        PathCurriculum(ControlledEffectBonus(make_ledge()), archive)
    with pytest.raises(ValueError, match="outer InterventionCurriculum"):
        InterventionCurriculum(PathCurriculum(make_ledge(), archive), []).reset()
    with pytest.raises(ValueError, match="layers 'TimeLimit, Ledge'"):
        PathCurriculum(Ledge(), archive)
    with pytest.raises(ValueError, match="no path to a reward"):
        PathCurriculum(Ledge(999), search_states(Ledge(999), 100, progress=False))
    with pytest.raises(TypeError, match=r"StateArchive\.load"):
        PathCurriculum(make_ledge(), "archive.safetensors")
    with pytest.raises(TypeError, match="VecPathCurriculum"):
        PathCurriculum(DummyVecEnv([make_ledge]), archive)
    with pytest.raises(ValueError, match="each needs a PathCurriculum"):
        VecPathCurriculum(workers := SubprocVecEnv([make_ledge], "fork"), archive)
    workers.close()
