"""`evaluate_protocols`, its results and its plots."""

import json
from functools import partial

import joblib
import numpy as np
import pytest
from PIL import Image
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from effectwrap import (
    CausalRepWrapper,
    ControlledEffectBonus,
    InterventionCurriculum,
    Protocol,
    Variable,
    evaluate_protocols,
    load_actor,
    make,
    save,
)
from effectwrap.evaluation import ProtocolResults, ProtocolScore, plot_bars, plot_radar
from effectwrap.interventions.protocols import thesis_protocols
from effectwrap.sb3 import VecCausalRep, unlink
from tests.toys import FAST_SETTINGS, run_random_steps

run_protocols = partial(evaluate_protocols, progress=False)
make_short_env = partial(make, max_episode_steps=5)
make_pendulum = partial(make_short_env, "Pendulum-v1")


def get_zero_action(observation):
    return np.zeros(9 if len(observation) > 30 else 1, np.float32)


def test_thesis_protocols_match_table_5_2():
    names = [variable.name for variable in make("Pushing").unwrapped.causal_variables]
    protocols = thesis_protocols(names)
    assert "".join(protocol.space for protocol in protocols) == "AABAAABABBAB"
    assert set(protocols[9].variables) == {
        "block_position",
        "goal_position",
        "block_mass",
        "floor_friction",
    }
    even, odd = (set(protocols[10].stage(episode).variables) for episode in (0, 1))
    assert (even - odd, odd - even) == ({"block_position", "goal_position"}, {"block_size"})


@pytest.mark.parametrize(
    ("task", "missing"),
    [("Pushing", []), ("Stacking2", [3]), ("Reaching", [1, 2, 3, 4, 6, 7, 8, 9])],
)
@pytest.mark.slow
def test_default_protocols_omit_those_with_missing_variables(task, missing):
    results = run_protocols(get_zero_action, make_short_env(task), episodes=2)
    assert list(results) == [f"P{index}" for index in range(12) if index not in missing]


def test_built_in_actor_reaches_sampled_goals():
    task = make("Pushing", max_episode_steps=300)
    score = run_protocols(load_actor("Pushing"), task, protocols="p5", episodes=3)["P5"]
    assert 0.6 < score.interval[0] < score.mean < score.interval[1] < score.last <= 1


@pytest.mark.slow
def test_scores_depend_on_seed_but_not_on_jobs_or_other_protocols():
    task = make_short_env("Pushing")
    baseline = run_protocols(get_zero_action, task, protocols=7, episodes=12)
    assert (
        run_protocols(get_zero_action, task, protocols=["P3", "P7"], episodes=12, jobs=2)["P7"]
        == baseline["P7"]
    )
    assert run_protocols(get_zero_action, task, protocols=7, episodes=12, seed=1) != baseline
    assert len(set(baseline["P7"].returns)) == 12


@pytest.mark.slow
def test_env_without_fractional_success_is_scored_by_task_return():
    results = run_protocols(get_zero_action, make_pendulum, episodes=2)
    assert list(results) == ["none", *(f"{v} {s}" for s in "AB" for v in ("m", "l", "g", "all"))]
    assert (results["none"].metric, results["none"].last) == ("return", None)
    bonus_env = ControlledEffectBonus(make_pendulum(), scale=10, **FAST_SETTINGS)
    run_random_steps(bonus_env, 100)
    assert run_protocols(get_zero_action, bonus_env, episodes=2) == results
    protocol_spec = {"name": "custom", "variables": [{"name": "max_speed", "a": ["1e-1", "1e-1"]}]}
    protocols = [protocol_spec, Protocol("m", "m")]
    results = run_protocols(get_zero_action, make_pendulum, protocols=protocols, episodes=1)
    assert list(results) == ["custom", "m"]


@pytest.fixture(scope="module")
def agent():
    env = VecNormalize(
        VecCausalRep(make_vec_env(make_pendulum, 2), **FAST_SETTINGS), norm_reward=False
    )
    return PPO("MlpPolicy", env, n_steps=64, seed=0, device="cpu").learn(128)


def test_agent_is_evaluated_with_its_frozen_representation_and_normalization(agent, tmp_path):
    options, env = {"protocols": "all A", "episodes": 3}, agent.get_env()
    counts_before = env.venv.component.learner.transitions, env.obs_rms.count
    results = run_protocols(agent, make_pendulum, **options)
    assert (env.venv.component.learner.transitions, env.obs_rms.count) == counts_before

    def predict_normalized(observation):
        return agent.predict(env.normalize_obs(observation), deterministic=True)[0]

    save(env, path := tmp_path / "state.safetensors")
    loaded = CausalRepWrapper(make_pendulum(), checkpoint=path, **FAST_SETTINGS)
    assert run_protocols(predict_normalized, loaded, **options) == results
    assert not loaded.component.frozen
    assert run_protocols(predict_normalized, make_pendulum, trained=path, **options) == results
    assert (
        run_protocols(agent, CausalRepWrapper(make_pendulum(), **FAST_SETTINGS), jobs=2, **options)
        == results
    )


def test_missing_or_untrained_representation_is_rejected(tmp_path):
    unlink(
        model := PPO(
            "MlpPolicy", CausalRepWrapper(make_pendulum(), FAST_SETTINGS), n_steps=64
        ).learn(64)
    )
    model.save(tmp_path / "model.zip")
    with pytest.raises(ValueError, match="pass trained="):
        run_protocols(PPO.load(tmp_path / "model.zip"), make_pendulum)
    with pytest.raises(ValueError, match="never trained or loaded"):
        run_protocols(
            PPO.load(tmp_path / "model.zip", CausalRepWrapper(make_pendulum())), make_pendulum
        )
    with pytest.raises(RuntimeError, match="never trained or loaded"):
        run_protocols(get_zero_action, CausalRepWrapper(make_pendulum()))


def test_recurrent_state_persists_only_within_an_episode():
    model = RecurrentPPO("MlpLstmPolicy", make_pendulum(), seed=0, device="cpu")
    options = {"protocols": "none", "episodes": 12}
    results = run_protocols(model, make_pendulum, **options)
    assert run_protocols(model, make_pendulum, jobs=2, **options) == results
    stateless_results = run_protocols(
        lambda o: model.predict(o, deterministic=True)[0], make_pendulum, **options
    )
    assert stateless_results != results


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocols": "P3"}, "no protocol 'P3'. Choose from: P0, P1, P2, P4"),
        ({"protocols": ["P1", 1]}, "unique names"),
        ({"protocols": Protocol("typo", "blok_mass")}, "Did you mean 'block_mass'"),
        ({"episodes": 0}, "episodes must be"),
    ],
)
def test_invalid_options_are_rejected_before_any_episode(options, message):
    with pytest.raises(ValueError, match=message):
        run_protocols(lambda _: 1 / 0, "Stacking2", **options)


def test_results_round_trip_through_json_and_plots_keep_labels(tmp_path):
    score = ProtocolScore(returns=(1, 2), integrated=(0.2, 0.4), final=(0, 1))
    results = ProtocolResults(P0=score, P1=score, P2=score)
    results.save(path := tmp_path / "new" / "scores.json")
    assert ProtocolResults.load(path) == results
    saved = json.loads(path.read_text())["P1"]
    assert saved["mean"] == pytest.approx(0.3)
    assert (saved["interval"], saved["last"]) == ([0.2, 0.4], 0.5)
    results_by_label = {"_plain": results, r"costs $\five$": results}
    for plot in (plot_bars, plot_radar):
        figure = plot(results_by_label, tmp_path / "plot.png")
        assert [text.get_text() for text in figure.legends[0].texts] == list(results_by_label)
        assert Image.open(tmp_path / "plot.png").width > 500
    assert [bar.get_height() for bar in plot_bars(results).axes[0].patches] == [score.mean] * 3


def test_protocol_accepts_variable_name_with_comma():
    env = make_pendulum()
    mass = Variable("mass, kg", (2, 2), apply=lambda env, value: setattr(env, "m", value))
    env.unwrapped.causal_variables = [mass, Variable("g", (9, 10))]
    task = InterventionCurriculum(env, variables="g")
    results = run_protocols(get_zero_action, task, protocols=["mass, kg A"], episodes=1)
    assert results["mass, kg A"].values == ({"mass, kg": 2},)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{"backend": "threading"}, {"max_nbytes": 1}], ids=str)
def test_any_joblib_backend_gives_the_results_of_one_job(backend):
    env = CausalRepWrapper(make_pendulum(), FAST_SETTINGS)
    model = PPO("MlpPolicy", env, n_steps=64, seed=0).learn(64)
    run = partial(
        run_protocols, model, make_pendulum(max_episode_steps=30), episodes=20, protocols=["m A"]
    )
    with joblib.parallel_config(**backend):
        np.testing.assert_array_equal(run(jobs=2)["m A"].returns, run()["m A"].returns)
