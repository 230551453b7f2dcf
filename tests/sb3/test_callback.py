"""`EffectCallback`: logging, checkpoints and synchronization of evaluation envs."""

import csv

import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from effectwrap import freeze, load, make
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.sb3 import EffectCallback, VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, make_learner_stack, snapshot_state

FREQUENT_UPDATE_SETTINGS = FAST_SETTINGS | {"learning_rate": 0.02, "train_every": 4}


def make_pendulum():
    return make("Pendulum-v1", max_episode_steps=20)


def create_ppo(make_env):
    venv = VecCausalRep(
        VecControlledEffectBonus(DummyVecEnv([make_env] * 2), FREQUENT_UPDATE_SETTINGS),
        FAST_SETTINGS,
    )
    return PPO("MlpPolicy", venv, n_steps=32, n_epochs=1, seed=0)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: create_ppo(Walker),
        lambda: SAC(
            "MlpPolicy",
            make_learner_stack(Walker(True), **FREQUENT_UPDATE_SETTINGS),
            learning_starts=400,
        ),
    ],
)
@pytest.mark.slow
def test_logs_task_return_bonus_and_losses(create_model, tmp_path):
    model = create_model()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(320, EffectCallback())
    with (tmp_path / "progress.csv").open() as file:
        *_, row = csv.DictReader(file)
    assert float(row["effectwrap/task_return"]) == float(row["rollout/ep_rew_mean"]) == 25
    for key in ("bonus", "bonus_return", "cen_effect_loss", "cen_updates", "causalcf_rollout_loss"):
        assert float(row[f"effectwrap/{key}"]) > 0


@pytest.mark.parametrize("callback_index", [0, 2])
@pytest.mark.slow
def test_state_is_saved_with_each_model_in_any_callback_order(tmp_path, callback_index):
    evaluation_env = DummyVecEnv([lambda: make_learner_stack(make_pendulum(), seed=5)])
    eval_callback = EvalCallback(
        evaluation_env, eval_freq=30, n_eval_episodes=1, best_model_save_path=tmp_path
    )
    callbacks = [CheckpointCallback(25, tmp_path, "run"), eval_callback]
    callbacks.insert(callback_index, EffectCallback())
    create_ppo(make_pendulum).learn(64, callbacks)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "best_model.effectwrap.safetensors",
        "best_model.zip",
        "run_50_steps.effectwrap.safetensors",
        "run_50_steps.zip",
    ]
    checkpoint = read_checkpoint(tmp_path / "run_50_steps.effectwrap.safetensors")
    assert checkpoint["cen"][0].description["transitions"] == 50

    reloaded_env = DummyVecEnv([lambda: make_learner_stack(make_pendulum())])
    load(reloaded_env, tmp_path / "best_model.effectwrap.safetensors")
    freeze(reloaded_env)
    assert snapshot_state(reloaded_env) == snapshot_state(evaluation_env)
    best_model = PPO.load(tmp_path / "best_model.zip")
    scores = []
    for env in (reloaded_env, evaluation_env):
        env.seed(0)
        scores.append(evaluate_policy(best_model, env, 1))
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_subprocess_evaluation_env_is_synchronized_without_affecting_training():
    evaluation_env = SubprocVecEnv([lambda: make_learner_stack(make_pendulum())], "fork")
    eval_callback = EvalCallback(evaluation_env, eval_freq=32, n_eval_episodes=1, verbose=0)
    model = create_ppo(make_pendulum).learn(128, [EffectCallback(), eval_callback])
    assert (
        snapshot_state(evaluation_env)
        == snapshot_state(model.get_env())
        == snapshot_state(create_ppo(make_pendulum).learn(128).get_env())
    )
    evaluation_env.close()


@pytest.mark.parametrize(
    ("make_evaluation_env", "message"),
    [
        (lambda model: model.get_env(), "is the training env"),
        (lambda _: Monitor(make_pendulum()), "evaluation env has none"),
        (lambda _: make_learner_stack(make_pendulum(), width=8), "width=16"),
    ],
)
@pytest.mark.filterwarnings("ignore:Training and eval env")
def test_invalid_evaluation_env_is_rejected_before_training(make_evaluation_env, message):
    model = create_ppo(make_pendulum)
    with pytest.raises(ValueError, match=message):
        model.learn(64, [EffectCallback(), EvalCallback(make_evaluation_env(model))])
    assert model.num_timesteps == 0
