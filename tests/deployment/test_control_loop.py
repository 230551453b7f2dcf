"""A deployed policy under a safety filter and faulty sensors, and what it reports."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import (
    CausalRepWrapper,
    InterventionCurriculum,
    StandalonePolicy,
    Variable,
    evaluate_protocols,
    fit_estimator,
    load,
    make,
    save,
    vector,
)
from effectwrap.sb3 import VecCausalRep
from tests.deployment.test_policy import OnnxPolicy
from tests.toys import FAST_SETTINGS

pytestmark = pytest.mark.slow
MASS = Variable("m", (0.5, 1.5))


def make_task():
    return InterventionCurriculum(make("Pendulum-v1", max_episode_steps=40), variables=[MASS])


class ClipTorque(gym.Wrapper):
    def step(self, action):
        *results, info = self.env.step(applied := np.clip(action, -0.01, 0.5))
        return *results, info | {"applied_action": applied}


@pytest.fixture(scope="module")
def model():
    env = VecCausalRep(DummyVecEnv([make_task] * 8))
    model = A2C("MlpPolicy", env, seed=0).learn(5000)
    fit_estimator(model, make_task(), steps=20, episodes=120, policy=push_randomly, progress=False)
    return model


@pytest.fixture(scope="module")
def graph(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "policy.onnx"
    StandalonePolicy(model).export_onnx(path)
    assert b"effectwrap" not in path.read_bytes()  # no stack trace with a path
    return OnnxPolicy(path)


def push_randomly(observation):
    return np.float32([2 * np.sin(1000 * observation[2])])


def feed_episode(policy, mass=1.3, seed=0, edit_frame=lambda step, frames: frames[step]):
    """The torques ignore the policy, as under a strict safety filter. Return its actions."""
    env = make_task()
    frames, torques = [env.reset(seed=seed, options={"intervention": {"m": mass}})[0]], [None]
    for _ in range(20):
        torques.append(push_randomly(frames[-1]))
        frames.append(env.step(torques[-1])[0])
    policy.reset()
    return np.array([policy(edit_frame(step, frames), x) for step, x in enumerate(torques)])


FAULTS = {
    "none": lambda step, frames: frames[step],
    "repeat": lambda step, frames: frames[{3: 2, 7: 6, 8: 6}.get(step, step)],
    "NaN": lambda step, frames: frames[step] + [0, np.nan if step in (0, 5) else 0, 0],
    "overflow": lambda step, frames: frames[step] + [3e38 * (step == 5), 0, 0],
    "spike": lambda step, frames: frames[step] + [0, 0, 100 * (step == 5)],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_frames_do_no_lasting_harm_in_python_or_onnx(model, graph, fault):
    feed_episode(policy := StandalonePolicy(model))
    expected_mean = policy.estimate_variables()["m"][0]
    actions = feed_episode(policy, edit_frame=FAULTS[fault])
    mean, std = policy.estimate_variables()["m"]
    assert mean == pytest.approx(expected_mean, abs=0.07)
    assert mean == pytest.approx(1.3, abs=0.2)
    np.testing.assert_allclose(feed_episode(graph, edit_frame=FAULTS[fault]), actions, atol=1e-3)
    np.testing.assert_allclose(graph.outputs["estimate:m"][0], [mean, std], atol=1e-3)
    assert graph.outputs["anomaly_score"][0] == pytest.approx(policy.get_anomaly_score(), abs=0.02)


def test_missing_frame_repeats_the_last_action(model):
    policy = StandalonePolicy(model)
    actions = feed_episode(policy, edit_frame=lambda step, x: None if step in (0, 4) else x[step])
    assert actions[0] == 0
    assert actions[3] == actions[4] != actions[5]


def test_estimates_are_calibrated_and_narrow_with_evidence(model):
    policy, masses = StandalonePolicy(model), np.linspace(0.5, 1.5, 40)
    prior_mean, prior_std = policy.estimate_variables()["m"]
    assert prior_mean == pytest.approx(1, abs=0.15)
    assert prior_std > 0.2  # the masses' own is 0.29
    estimates = []
    for seed, mass in enumerate(masses):
        feed_episode(policy, mass, seed)
        estimates.append(policy.estimate_variables()["m"])
    means, stds = np.transpose(estimates)
    assert np.mean(abs(means - masses) < 2 * stds) >= 0.85
    assert stds.mean() < 0.08


def test_anomaly_score_rises_with_an_unseen_mass_or_a_stuck_sensor(model):
    def measure_scores(**options):
        policy = StandalonePolicy(model)
        return [
            (feed_episode(policy, seed=seed, **options), policy.get_anomaly_score())[1]
            for seed in range(5)
        ]

    limit = max(measure_scores(mass=0.9))
    assert min(measure_scores(mass=0.15)) > limit
    assert min(measure_scores(edit_frame=lambda step, frames: frames[min(step, 5)])) > limit


def test_estimator_is_saved_with_the_agent_the_policy_and_the_wrapper(model, tmp_path):
    feed_episode(policy := StandalonePolicy(model))
    policy.save(tmp_path / "policy")
    model.save(file := io.BytesIO())
    for copy in (StandalonePolicy.load(tmp_path / "policy"), StandalonePolicy(A2C.load(file))):
        feed_episode(copy)
        assert copy.estimate_variables() == policy.estimate_variables()
    save(model.env, tmp_path / "wrapper")
    env = CausalRepWrapper(make_task(), checkpoint=tmp_path / "wrapper")
    observation, _ = env.reset(seed=0, options={"intervention": {"m": 1.3}})
    for _ in range(20):
        observation = env.step(push_randomly(observation))[0]
    assert env.estimate_variables() == policy.estimate_variables()
    assert env.get_anomaly_score() == policy.get_anomaly_score()
    env.component.learner.update()
    with pytest.raises(RuntimeError, match="has trained since"):
        env.estimate_variables()


def test_estimator_can_be_fitted_to_an_agent_without_its_env(model):
    model.save(file := io.BytesIO())
    variables = [Variable("g", (9, 11))]
    options = {"variables": variables, "steps": 2, "episodes": 20, "progress": False}
    fit_estimator(loaded := A2C.load(file), "Pendulum-v1", **options)
    assert list(StandalonePolicy(loaded).estimate_variables()) == ["g"]


FORMS = {
    "single": lambda make_env: CausalRepWrapper(make_env(), FAST_SETTINGS),
    "SB3": lambda make_env: VecCausalRep(DummyVecEnv([make_env]), FAST_SETTINGS),
    **{
        mode.name: lambda make_env, mode=mode: vector.CausalRepWrapper(
            SyncVectorEnv([make_env], autoreset_mode=mode), FAST_SETTINGS
        )
        for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_reported_action_is_equivalent_to_commanding_it(form):
    torques, observations = np.float32(2 * np.sin(np.arange(100))), []
    for make_env, actions in (
        (lambda: ClipTorque(make_task()), torques),
        (make_task, torques.clip(-0.01, 0.5)),
    ):
        env = FORMS[form](make_env)
        (env.seed(0), env.reset()) if form == "SB3" else env.reset(seed=0)
        shape = (1,) if form == "single" else (1, 1)
        observations.append([env.step(action.reshape(shape))[0] for action in actions])
    np.testing.assert_array_equal(*observations)


def test_evaluation_tells_the_policy_the_applied_action(model):
    load(wrapped := CausalRepWrapper(ClipTorque(make_task())), model)
    options = {"protocols": ["m A"], "episodes": 2, "progress": False}
    expected = evaluate_protocols(model, wrapped, **options)["m A"].returns
    actual = evaluate_protocols(StandalonePolicy(model), ClipTorque(make_task()), **options)
    np.testing.assert_allclose(actual["m A"].returns, expected, rtol=1e-6)


def test_errors_name_the_remedy(model):
    with pytest.raises(ValueError, match=r"applied_action has shape \(2,\), expected \(1,\)"):
        StandalonePolicy(model)(np.zeros(3), [0, 0])
    with pytest.raises(RuntimeError, match="fit_estimator"):
        CausalRepWrapper(make_task()).estimate_variables()
    with pytest.raises(RuntimeError, match="no representation"):
        StandalonePolicy(A2C("MlpPolicy", make_task())).get_anomaly_score()


def test_agent_without_torch_weights_is_rejected():
    class JaxAgent(A2C):
        def _get_torch_save_params(self):  # as in SBX
            return [], []

    with pytest.raises(TypeError, match="needs a torch policy"):
        StandalonePolicy(JaxAgent("MlpPolicy", make_task()))
