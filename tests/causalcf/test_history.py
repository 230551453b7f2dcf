"""The encoder's window of earlier steps, and training from logged episodes."""

import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from benchmarks.robustness.arm import make_arm
from effectwrap import CausalRepWrapper, fit_representation, load, make, save
from effectwrap.causalcf.history import Steps, advance_history, build_inputs
from effectwrap.causalcf.slots import SlotNormalizer
from effectwrap.evaluation import probe_variables


def log_episodes(env, count, length):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(count):
        actions = np.array([env.action_space.sample() for _ in range(length)])
        yield np.array([env.reset()[0], *(env.step(action)[0] for action in actions)]), actions


def fit_pendulum(episodes):
    env = make("Pendulum-v1")
    return fit_representation(episodes, env.observation_space, env.action_space, 3, progress=False)


@pytest.mark.slow
def test_payload_and_motion_are_read_from_logged_angles_alone():
    arm = make_arm(has_velocities=False)
    spaces = arm.observation_space, arm.action_space
    fitted = fit_representation(log_episodes(arm, 100, 100), *spaces, 400, progress=False)
    load(env := CausalRepWrapper(arm, frozen=True), fitted)
    report = probe_variables(env, steps=[60], episodes=80, progress=False)
    assert report.r2()["mass:load"][0] > 0.85
    env.reset(seed=0)
    start = [env.step(np.float32([1, 0]))[0] for _ in range(5)][-1][:2]
    forecast = env.predict(np.zeros((3, 2)))[-1, :2]
    actual = [env.step(np.zeros(2))[0] for _ in range(3)][-1][:2]
    assert np.linalg.norm(forecast - actual) < 0.3 * np.linalg.norm(actual - start)


@given(st.integers(1, 5), st.lists(st.booleans(), min_size=2, max_size=9))
def test_history_is_the_latest_consecutive_steps(history, gaps):
    learner = CausalRepWrapper(make("Pendulum-v1"), replay_bytes="64 KiB").component.learner
    rng, count = np.random.default_rng(0), len(gaps)
    features, actions = rng.normal(size=(count + 1, 1, 3)), rng.normal(size=(count, 1, 1))
    before = features[:-1] + np.reshape(gaps, (-1, 1, 1))
    steps = Steps(before, actions, features[1:], np.ones((count, 1), bool))
    normalizer = SlotNormalizer(learner.adapter, learner.scales)
    states, conditions, changes, _ = build_inputs(steps, normalizer, history, is_robust=True)
    assert not conditions[0, :, 1:].any()
    for step in range(1, count):
        expected = advance_history(states[step - 1], conditions[step - 1], changes[step - 1], 1)
        np.testing.assert_array_equal(states[step, ..., 3:], expected[0] * (not gaps[step]))
        np.testing.assert_array_equal(conditions[step, :, 1:], expected[1] * (not gaps[step]))


@given(st.integers(1, 6), st.sampled_from([1e3, -1e9, 0]))
def test_one_corrupt_frame_is_left_out_and_interpolated_in_the_history(index, spike):
    learner = CausalRepWrapper(make("Pendulum-v1"), replay_bytes="64 KiB").component.learner
    normalizer = SlotNormalizer(learner.adapter, learner.scales)
    normalizer.expects_change = True
    features, actions = np.arange(10.0)[:, None, None] * [0.1, 0.2, 0.3], np.ones((9, 1, 1))
    corrupt = features.copy()
    corrupt[index] = features[index - 1] + [0, 0, spike]  # 0 repeats the frame
    expected, actual = (
        build_inputs(Steps(x[:-1], actions, x[1:], np.ones((9, 1), bool)), normalizer, 4, True)
        for x in (features, corrupt)
    )
    assert np.flatnonzero(~actual.mask).tolist() == [index - 1, index]
    for expected_values, values in zip(expected[:3], actual[:3], strict=True):
        np.testing.assert_allclose(values[actual.mask], expected_values[actual.mask], rtol=1e-5)


def test_every_form_of_logs_gives_the_same_representation(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    pairs = list(log_episodes(env := make("Pendulum-v1"), 3, 20))
    flags = [False] * 19 + [True]
    buffers = [
        EpisodeBuffer(index, None, None, *pair, [0.0] * 20, [False] * 20, flags, {})
        for index, pair in enumerate(pairs)
    ]
    with pytest.warns(UserWarning, match="is set to None"):
        dataset = minari.create_dataset_from_buffers("logs-v0", buffers, env)
    forms = (
        [{"observations": x.tolist(), "actions": a[:, 0].tolist()} for x, a in pairs],
        [(x, np.vstack([a, [[np.nan]]])) for x, a in pairs],
        [(np.vstack([*(np.vstack([x, [np.nan] * 3]) for x, _ in pairs)]).tolist(),
          np.vstack([np.pad(a, [(0, 2), (0, 0)]) for _, a in pairs]))],
    )  # fmt: skip
    expected = fit_pendulum(pairs).identity
    assert fit_representation(dataset, updates=3, progress=False).identity == expected
    assert [fit_pendulum(form).identity for form in forms] == [expected] * 3
    save(fit_pendulum(pairs), tmp_path / "fitted")
    assert CausalRepWrapper(env, checkpoint=tmp_path / "fitted").component.identity == expected


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "no step"),
        ((np.zeros((5, 3)), np.zeros((4, 1))), "Pass a single episode in a list"),
        ([(np.zeros((9, 3)), np.zeros((4, 1)))], r"\[9\] observations and 4 actions"),
        ([(np.zeros((5, 2)), np.zeros((4, 1)))], r"has shape \(2,\)"),
    ],
)
def test_invalid_logs_are_rejected(episodes, message):
    with pytest.raises(ValueError, match=message):
        fit_pendulum(episodes)


def test_arrays_need_their_spaces():
    with pytest.raises(ValueError, match=r"Pass env\.observation_space"):
        fit_representation([(np.zeros((5, 3)), np.zeros((4, 1)))])
