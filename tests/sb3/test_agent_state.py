"""Wrapper state is saved, copied and loaded together with its agent."""

import copy
import io
import json
import lzma
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import RescaleAction
from sb3_contrib import ARS, MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from effectwrap import (
    AdaptiveCurriculum,
    CausalRepWrapper,
    CheckpointError,
    ControlledEffectBonus,
    InterventionCurriculum,
    Stage,
    StandalonePolicy,
    evaluate_protocols,
    freeze,
    load,
    make,
    save,
    unfreeze,
    vector,
)
from effectwrap.sb3 import RepresentationError, VecCausalRep, VecControlledEffectBonus, unlink
from tests.toys import (
    FAST_SETTINGS,
    Walker,
    make_learner_stack,
    run_random_steps,
    run_random_vec_steps,
    snapshot_state,
)

PPO_OPTIONS = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.02}


def make_forked_vec_env(env_factories):
    return SubprocVecEnv(env_factories, start_method="fork")


def make_pendulum():
    return Monitor(make("Pendulum-v1", max_episode_steps=20))


def make_rep_env(**settings):
    return CausalRepWrapper(make_pendulum(), FAST_SETTINGS, **settings)


def make_rep_vec_env(**settings):
    return VecCausalRep(DummyVecEnv([make_pendulum]), FAST_SETTINGS, **settings)


def create_ppo(env, seed=0):
    return PPO("MlpPolicy", env, seed=seed, **PPO_OPTIONS)


def evaluate_return(model, env):
    env = DummyVecEnv([lambda: env]) if isinstance(env, gym.Env) else env
    env.seed(1)
    return evaluate_policy(model, env, 1)[0]


def run_predict_loop(model, env):
    """Return the same episode return as `evaluate_return`, using a loop over `predict`."""
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        observation, _ = env.reset(seed=1)
    else:
        env.seed(1)
        observation = env.reset()
    episode_return = 0
    for _ in range(20):
        observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
        episode_return += np.ravel(reward)[0]
    return episode_return


def approx_return(value):
    return pytest.approx(value, rel=1e-6)


def read_format_1_agent():
    return io.BytesIO(lzma.decompress(Path("tests/fixtures/format_1_agent.zip.xz").read_bytes()))


def get_identity(env):
    return env.component.identity


@pytest.fixture(scope="module", params=[PPO, SAC])
def saved_agent(request, tmp_path_factory):
    """The algorithm, the agent's path, and its return with the representation it trained on."""
    env = VecCausalRep(DummyVecEnv([make_pendulum] * 2), FAST_SETTINGS, learning_rate=0.02)
    options = PPO_OPTIONS if request.param is PPO else {"learning_starts": 48}
    model = request.param("MlpPolicy", env, seed=0, **options).learn(64)
    model.save(path := tmp_path_factory.mktemp("agent") / "agent.zip")
    save(env, checkpoint_path := path.with_suffix(".safetensors"))
    unlink(model)
    expected_return = approx_return(
        run_predict_loop(model, make_rep_env(checkpoint=checkpoint_path, frozen=True))
    )
    assert run_predict_loop(model, make_rep_env()) != expected_return
    return request.param, path, expected_return


ENV_FACTORIES = {
    "single": make_rep_env,
    "VecEnv": make_rep_vec_env,
    "in each env": lambda: DummyVecEnv([make_rep_env]),
    "in a subprocess": lambda: make_forked_vec_env([make_rep_env]),
    "with a bonus": lambda: make_learner_stack(make_pendulum(), {"scale": 100, "task_weight": 3}),
    "with a bonus in a subprocess": lambda: make_forked_vec_env(
        [lambda: make_learner_stack(make_pendulum(), {"scale": 100})]
    ),
}


@pytest.mark.parametrize("make_env", ENV_FACTORIES.values(), ids=ENV_FACTORIES)
@pytest.mark.parametrize("with_env", [False, True])
@pytest.mark.parametrize("compute_return", [evaluate_return, run_predict_loop])
@pytest.mark.slow
def test_loaded_agent_uses_its_saved_representation(
    saved_agent, make_env, with_env, compute_return
):
    algorithm, path, expected_return = saved_agent
    env = make_env()
    model = algorithm.load(path, env if with_env else None)
    for _ in range(2):
        assert compute_return(model, env) == expected_return
    env.close()


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: vector.CausalRepWrapper(SyncVectorEnv([make_pendulum]), FAST_SETTINGS),
        lambda: SyncVectorEnv([make_rep_env]),
        lambda: AsyncVectorEnv([make_rep_env]),
        lambda: RescaleAction(RescaleAction(make_rep_env(), -1, 1), -2, 2),
    ],
)
@pytest.mark.slow
def test_predict_loop_is_detected_on_gymnasium_stacks(saved_agent, make_env):
    algorithm, path, expected_return = saved_agent
    env = make_env()
    assert run_predict_loop(algorithm.load(path), env) == expected_return
    env.close()


def test_predict_loop_is_detected_through_vec_normalize():
    model = create_ppo(training_env := VecNormalize(make_rep_vec_env(), norm_reward=False)).learn(
        64
    )
    training_env.training = False
    evaluation_env = VecNormalize(make_rep_vec_env(), training=False, norm_reward=False)
    evaluation_env.obs_rms = training_env.obs_rms
    assert run_predict_loop(model, evaluation_env) == approx_return(
        evaluate_return(model, training_env)
    )


def test_representation_is_copied_with_policy_weights(saved_agent, tmp_path):
    algorithm, path, expected_return = saved_agent
    source = algorithm.load(path)
    source.policy.save(tmp_path / "policy")
    torch.save(source.policy.state_dict(), tmp_path / "weights")
    models = [
        algorithm("MlpPolicy", VecNormalize(make_rep_vec_env(), norm_obs=False)) for _ in range(3)
    ]
    models[0].set_parameters(path)
    models[1].set_parameters(source.get_parameters())
    models[2].policy.load_state_dict(torch.load(tmp_path / "weights"))
    policies = [
        source.policy,
        copy.deepcopy(source.policy),
        source.policy.load(tmp_path / "policy"),
    ]
    for actor in (*models, *policies):
        assert evaluate_return(actor, make_rep_vec_env()) == expected_return
        assert run_predict_loop(actor, make_rep_env()) == expected_return


def test_evaluation_before_training_does_not_affect_later_evaluation():
    model, evaluation_env = create_ppo(make_rep_vec_env()), make_rep_vec_env()
    evaluate_return(model, evaluation_env), evaluate_return(model.policy, evaluation_env)
    for _ in range(2):
        model.learn(64)
        assert evaluate_return(model, evaluation_env) == evaluate_return(model, make_rep_vec_env())
        assert (
            get_identity(evaluation_env)
            == get_identity(model.env)
            == repr(model.effectwrap_representation)
        )


@pytest.mark.parametrize("compute_return", [evaluate_return, run_predict_loop])
def test_evaluation_on_training_env_disables_learning_and_bonus(compute_return):
    env = make_learner_stack(AdaptiveCurriculum(make_pendulum()), {"scale": 100})
    model = create_ppo(env).learn(64)
    initial_state = snapshot_state(env)
    compute_return(model, model.get_env())
    final_state = snapshot_state(env)
    # The curriculum's random generator advances, so compare only its episode count.
    assert (
        final_state.pop("curriculum")[0][0]["episodes"]
        == initial_state.pop("curriculum")[0][0]["episodes"]
    )
    assert final_state == initial_state
    assert not env.env.component.values.any()
    model.learn(64)
    assert all(snapshot_state(env)[name] != initial_state[name] for name in initial_state)


def test_random_steps_do_not_modify_agent_representation(saved_agent):
    algorithm, path, expected_return = saved_agent
    run_random_vec_steps(env := make_rep_vec_env(), 40)
    model = algorithm.load(path, env)
    run_random_vec_steps(env, 150)
    model.learn(0).save(resaved_file := io.BytesIO())
    assert evaluate_return(algorithm.load(resaved_file), make_rep_vec_env()) == expected_return


def test_agents_sharing_an_env_keep_separate_representations():
    env = make_rep_vec_env(learning_rate=0.02)
    first_model = create_ppo(env).learn(64)
    expected = evaluate_return(first_model, make_rep_vec_env())
    second_model = create_ppo(env, seed=1).learn(64)
    assert repr(first_model.effectwrap_representation) != repr(
        second_model.effectwrap_representation
    )
    assert evaluate_return(first_model, env) == expected
    assert run_predict_loop(second_model, env) == approx_return(
        evaluate_return(second_model, make_rep_vec_env())
    )
    first_model.learn(32)
    assert env.component.learner.transitions == 96


def test_interleaved_agents_on_identical_envs_use_their_representations():
    models = [
        create_ppo(make_rep_env(seed=seed, learning_rate=0.02), seed).learn(64) for seed in (0, 1)
    ]
    envs, episode_returns = [make_rep_env(), make_rep_env()], np.zeros(2)
    observations = [env.reset(seed=1)[0] for env in envs]
    for _ in range(20):
        actions = [
            model.predict(observation, deterministic=True)[0]
            for model, observation in zip(models, observations, strict=True)
        ]
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        observations, episode_returns = (
            [step[0] for step in steps],
            episode_returns + [step[1] for step in steps],
        )
    assert list(episode_returns) == approx_return(
        [evaluate_return(model, make_rep_vec_env()) for model in models]
    )


def test_evaluating_another_agent_in_a_callback_does_not_affect_training(saved_agent):
    class EvaluateOtherAgent(BaseCallback):
        def _on_step(self):
            assert (
                self.n_calls % 16
                or run_predict_loop(other_model, evaluation_env) == expected_return
            )
            return True

    algorithm, path, expected_return = saved_agent
    other_model, evaluation_env, env = algorithm.load(path), make_rep_env(), make_rep_env()
    create_ppo(env).learn(64, EvaluateOtherAgent())
    assert env.component.learner.transitions == 64


def test_predictions_for_one_env_do_not_stop_learning_in_another():
    def make_cartpole():
        return CausalRepWrapper(make("CartPole-v1"), FAST_SETTINGS)

    model, controlled_env, other_env = (
        create_ppo(make_cartpole()).learn(32),
        make_cartpole(),
        make_cartpole(),
    )
    observation, _ = controlled_env.reset(seed=0)
    other_env.reset(seed=1)
    for _ in range(6):
        action = model.predict(observation)[0]
        other_env.step(action)
        observation = controlled_env.step(action)[0]
    assert other_env.component.learner.transitions == 6


def test_pretrained_representation_is_replaced_only_by_explicit_load(saved_agent):
    algorithm, path, expected_return = saved_agent
    run_random_steps(pretrained_env := make_rep_env(), 40)
    initial_state, model = snapshot_state(pretrained_env), algorithm.load(path)
    for compute_return in (evaluate_return, run_predict_loop):
        with pytest.raises(RepresentationError, match=r"effectwrap.load\(env, model\)"):
            compute_return(model, pretrained_env)
    assert snapshot_state(pretrained_env) == initial_state
    load(pretrained_env, model)
    assert evaluate_return(model, pretrained_env) == expected_return


def test_switching_representation_requires_unlink(tmp_path):
    model = create_ppo(env := make_rep_env()).learn(32)
    run_random_steps(other_env := make_rep_env(seed=1), 40)
    save(other_env, tmp_path / "other")
    load(env, tmp_path / "other")
    freeze(env)
    with pytest.raises(RepresentationError, match="unlink"):
        model.learn(32)
    unlink(model)
    assert repr(model.learn(32).effectwrap_representation) == get_identity(other_env)


def test_constant_mode_requires_load_before_reset():
    model = create_ppo(make_rep_env(mode="constant")).learn(64)
    with pytest.raises(RepresentationError, match=r"before env\.reset"):
        run_predict_loop(model, make_rep_env(mode="constant"))
    load(env := make_rep_env(mode="constant"), model)
    assert run_predict_loop(model, env) == approx_return(
        evaluate_return(model, make_rep_env(mode="constant"))
    )


def test_evaluation_env_from_same_checkpoint_receives_agent_state(saved_agent):
    make_env = partial(make_rep_env, checkpoint=saved_agent[1].with_suffix(".safetensors"))
    model = create_ppo(env := make_env()).learn(128)
    evaluate_return(model, evaluation_env := make_env())
    assert get_identity(evaluation_env) == get_identity(env) != get_identity(make_env())


def test_initially_frozen_stack_can_evaluate_an_agent(saved_agent):
    algorithm, path, expected_return = saved_agent
    assert (
        evaluate_return(algorithm.load(path), make_learner_stack(make_pendulum(), frozen=True))
        == expected_return
    )


def test_dqn_exploration_actions_keep_eval_mode():
    model = DQN("MlpPolicy", env := make_learner_stack(Walker()), buffer_size=99, seed=0).learn(40)
    model.exploration_rate, initial_state = 0.5, snapshot_state(env)
    observation = env.step(model.predict(env.reset()[0], deterministic=True)[0])[0]
    for _ in range(20):
        observation, reward, *_ = env.step(model.predict(observation)[0])
        assert reward == 1
    assert snapshot_state(env) == initial_state


@pytest.mark.slow
def test_agent_file_loads_without_importing_effectwrap(saved_agent):
    script = "import sys, stable_baselines3 as sb; getattr(sb, sys.argv[1]).load(sys.argv[2])"
    command = [sys.executable, "-c", script, saved_agent[0].__name__, saved_agent[1]]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_architecture_mismatch_error_names_the_setting(saved_agent):
    algorithm, path, _ = saved_agent
    with pytest.raises(CheckpointError, match="width=16"):
        evaluate_policy(algorithm.load(path), make_rep_env(width=8), 1)
    with pytest.raises(CheckpointError, match="width=16"):
        algorithm.load(path, make_rep_env(width=8))


def test_agent_without_representation_rejects_untrained_env():
    unlink(model := create_ppo(make_rep_env()).learn(32))
    model.save(file := io.BytesIO())
    with pytest.raises(RepresentationError, match=r"effectwrap.load\(env, path\)"):
        evaluate_policy(PPO.load(file), make_rep_env(), 1)


def test_freeze_persists_until_unfreeze():
    model, env = create_ppo(make_rep_vec_env()).learn(32), make_rep_vec_env()
    evaluate_return(model, env)
    freeze(env)
    frozen_identity = get_identity(env)
    model.set_env(env)
    model.learn(128)
    assert get_identity(env) == frozen_identity
    unfreeze(env)
    model.learn(128)
    assert get_identity(env) != frozen_identity


def make_staged_env():
    return InterventionCurriculum(make_pendulum(), [Stage("g"), Stage("m", start=2)])


STACK_FACTORIES = {
    "single": lambda: make_learner_stack(AdaptiveCurriculum(make_staged_env())),
    "VecEnv": lambda: VecCausalRep(
        VecControlledEffectBonus(make_forked_vec_env([make_staged_env] * 2), FAST_SETTINGS),
        FAST_SETTINGS,
    ),
    "only in subprocesses": lambda: make_forked_vec_env(
        [lambda: make_learner_stack(make_staged_env())] * 2
    ),
    "only a curriculum": lambda: make_forked_vec_env([make_staged_env] * 2),
}


@pytest.mark.parametrize("make_env", STACK_FACTORIES.values(), ids=STACK_FACTORIES)
@pytest.mark.parametrize("resume_method", ["load", "set_env"])
@pytest.mark.slow
def test_resume_restores_all_state_after_env_is_closed(make_env, resume_method):
    model = create_ppo(env := make_env()).learn(128)
    expected = snapshot_state(env)
    env.close()
    model.save(file := io.BytesIO())
    if resume_method == "load":
        PPO.load(file, env := make_env())
        assert snapshot_state(env) == expected
    else:
        (model := PPO.load(file)).set_env(env := make_env())
        model.learn(0, reset_num_timesteps=False)
        assert (
            snapshot_state(env)["curriculum"][0][0]["episodes"]
            == expected["curriculum"][0][0]["episodes"]
            > 2
        )
        assert snapshot_state(env).get("cen") == expected.get("cen")
    env.close()


def test_save_warns_and_succeeds_after_workers_exit():
    model = create_ppo(env := STACK_FACTORIES["VecEnv"]()).learn(64)
    for process in env.unwrapped.processes:
        process.kill(), process.join()
    with pytest.warns(UserWarning, match="workers have stopped"):
        model.save(file := io.BytesIO())
    assert repr(PPO.load(file).effectwrap_representation) == get_identity(env)


def test_state_without_matching_wrapper_survives_resaving():
    create_ppo(env := make_learner_stack(make_pendulum())).learn(64).save(file := io.BytesIO())
    PPO.load(file, make_rep_env()).learn(32).save(resaved_file := io.BytesIO())
    load(other_env := make_learner_stack(make_pendulum()), PPO.load(resaved_file))
    assert snapshot_state(other_env)["cen"] == snapshot_state(env)["cen"]


def test_incompatible_bonus_warns_on_load():
    create_ppo(ControlledEffectBonus(make_pendulum(), FAST_SETTINGS)).learn(32).save(
        file := io.BytesIO()
    )
    with pytest.warns(UserWarning, match=r"does not resume.*width=16"):
        PPO.load(file, ControlledEffectBonus(make_pendulum(), width=8))


def test_bonus_loaded_between_learn_calls_continues_training(tmp_path):
    run_random_steps(other_env := ControlledEffectBonus(make_pendulum(), FAST_SETTINGS), 500)
    save(other_env, tmp_path / "other")
    model = create_ppo(env := ControlledEffectBonus(make_pendulum(), FAST_SETTINGS)).learn(32)
    load(env, tmp_path / "other")
    model.learn(32)
    assert env.component.learner.transitions == 532


def test_eval_callback_receives_latest_state_without_effect_callback():
    env, evaluation_env = make_rep_env(), make_rep_env()
    create_ppo(env).learn(
        96, EvalCallback(evaluation_env, n_eval_episodes=1, eval_freq=8, verbose=0)
    )
    assert get_identity(evaluation_env) == get_identity(env)
    assert env.component.learner.updates > 3


def test_sb3_contrib_evaluation_loop_is_detected():
    env, evaluation_env = (CausalRepWrapper(Monitor(Walker()), FAST_SETTINGS) for _ in range(2))
    evaluate_masked(MaskablePPO("MlpPolicy", env, **PPO_OPTIONS).learn(32), evaluation_env, 1)
    assert snapshot_state(evaluation_env) == snapshot_state(env)


def test_ars_trains_representation_and_rejects_bonus_and_async_eval():
    model = ARS("LinearPolicy", env := make_rep_env(), n_delta=2, seed=0).learn(100)
    assert env.component.learner.transitions == model.num_timesteps
    with pytest.raises(ValueError, match="never hold the bonus"):
        ARS("LinearPolicy", make_learner_stack(make_pendulum()), n_delta=2).learn(100)
    workers = AsyncEval([lambda: DummyVecEnv([make_pendulum])], torch.nn.Identity(), "fork")
    with pytest.raises(ValueError, match="async_eval"):
        model.learn(100, async_eval=workers)
    workers.close()


def test_evaluate_protocols_uses_agent_representation_and_rejects_another(saved_agent):
    algorithm, path, _ = saved_agent
    load(env := make_rep_env(), model := algorithm.load(path))
    options = {"protocols": "none", "episodes": 2, "progress": False}
    expected = evaluate_protocols(model, make_pendulum, **options)["none"].mean
    for task, source in ((make_pendulum, env), (make_rep_env, None)):
        results = evaluate_protocols(model, task, trained=source, **options)
        assert results["none"].mean == pytest.approx(expected)
    run_random_steps(other_env := make_rep_env(), 40)
    with pytest.raises(RepresentationError, match="holds its own"):
        evaluate_protocols(model, make_pendulum, trained=other_env, **options)


@pytest.mark.parametrize(
    "load_method", ["load", "load with env", "predict", "saved again", "standalone"]
)
def test_format_1_agent_reproduces_recorded_outputs(load_method):
    file = read_format_1_agent()
    expected = json.loads(Path("tests/fixtures/format_1_agent.json").read_text())
    env = CausalRepWrapper(make("Pendulum-v1"), width=4, size=4)
    model = PPO.load(file, env if load_method in ("load with env", "saved again") else None)
    if load_method == "load":
        load(env, model)
        freeze(env)
    if load_method == "saved again":
        model.learn(0).save(resaved_file := io.BytesIO())
        model, env = PPO.load(resaved_file), CausalRepWrapper(make("Pendulum-v1"), width=4, size=4)
    select_action = lambda observation: model.predict(observation, deterministic=True)[0]  # noqa: E731
    if load_method == "standalone":
        select_action, env = StandalonePolicy(model), make("Pendulum-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(40):
        observation = env.step(action := select_action(observation))[0]
    np.testing.assert_allclose(action, expected["fortieth_action"], atol=1e-4)
    expected_observation = expected["fortieth_observation"][: len(observation)]
    np.testing.assert_allclose(observation, expected_observation, atol=1e-4)


def test_predict_loop_is_detected_through_observation_and_action_transforms():
    def make_env():
        bound = np.float32(1)
        return VecNormalize(DummyVecEnv([lambda: RescaleAction(make_rep_env(), -bound, bound)]))

    model = create_ppo(training_env := make_env()).learn(64)
    envs = [make_env(), make_env()]
    for env in envs:
        env.obs_rms, env.training, env.norm_reward = training_env.obs_rms, False, False
    actual_return = run_predict_loop(model, envs[0])
    load(envs[1], model)
    assert actual_return == approx_return(run_predict_loop(model, envs[1]))
    assert get_identity(envs[0].envs[0].env) == str(model.effectwrap_representation)


@pytest.mark.parametrize("compute_return", [evaluate_return, run_predict_loop])
def test_actor_network_uses_agent_representation(saved_agent, compute_return):
    algorithm, path, expected_return = saved_agent
    model = algorithm.load(path)
    assert compute_return(getattr(model, "actor", model.policy), make_rep_env()) == expected_return


def test_format_1_agent_stored_in_an_attribute_is_detected():
    env = CausalRepWrapper(make("Pendulum-v1"), width=4, size=4)
    runner = SimpleNamespace(model=PPO.load(read_format_1_agent()))
    env.step(runner.model.predict(env.reset(seed=0)[0])[0])
    assert get_identity(env) == str(runner.model.effectwrap_representation)


def test_set_parameters_rejects_weights_without_representation():
    model = create_ppo(make_rep_vec_env()).learn(64)
    unlink(other_model := create_ppo(make_rep_vec_env(), seed=1).learn(64))
    other_model.save(file := io.BytesIO())
    initial_parameters = model.policy.parameters_to_vector()
    with pytest.raises(RepresentationError, match="without their representation"):
        model.set_parameters(file)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), initial_parameters)
    unlink(model)
    model.set_parameters(file)
    assert (model.policy.parameters_to_vector() == other_model.policy.parameters_to_vector()).all()


@pytest.mark.parametrize("operation", ["load", "freeze"])
def test_loaded_or_frozen_bonus_is_not_replaced_by_agent_state(tmp_path, operation):
    first_env, env = (
        VecControlledEffectBonus(DummyVecEnv([make_pendulum]), FAST_SETTINGS) for _ in range(2)
    )
    model = create_ppo(first_env).learn(32)
    run_random_vec_steps(env, 200)
    save(env, tmp_path / "bonus")
    load(env, tmp_path / "bonus") if operation == "load" else freeze(env)
    update_count = env.component.learner.updates
    model.set_env(env)
    model.learn(32)
    assert env.component.learner.updates >= update_count > 2 * first_env.component.learner.updates


def test_scale_assigned_on_vec_normalize_is_forwarded_to_bonus():
    env = VecNormalize(
        bonus := VecControlledEffectBonus(DummyVecEnv([make_pendulum]), FAST_SETTINGS)
    )
    env.reset()
    env.scale = 0.25
    env.step(np.zeros((1, 1)))
    assert bonus.scale == env.scale == 0.25


def test_evaluation_can_start_before_first_representation_update():
    env, evaluation_env = make_rep_env(), make_rep_env()
    create_ppo(env).learn(
        96, EvalCallback(evaluation_env, n_eval_episodes=1, eval_freq=2, verbose=0)
    )
    assert get_identity(evaluation_env) == get_identity(env) is not None
