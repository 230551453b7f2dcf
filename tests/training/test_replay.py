import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from effectwrap.training.replay import ReplayBuffer
from effectwrap.training.statistics import FeatureScales

FIELDS = {"id": ((3,), np.int64)}  # env, sequence, position in the sequence


@given(st.integers(1, 4), st.integers(0, 400), st.floats(0, 0.5), st.integers(0, 99))
def test_sequences_never_span_episodes_envs_or_overwritten_rows(num_envs, steps, end_rate, seed):
    rng = np.random.default_rng(seed)
    replay = ReplayBuffer(FIELDS, 100 * 40, num_envs)
    ids = np.stack([np.arange(num_envs), np.zeros(num_envs, int), np.zeros(num_envs, int)], 1)
    for _ in range(steps + 1):
        ended = np.flatnonzero(rng.random(num_envs) < end_rate)
        replay.end_sequences(ended)
        ids[ended, 1] += 1
        envs = np.union1d(np.flatnonzero(rng.random(num_envs) < 0.8), [0])
        ids[envs, 2] += 1
        replay.append(envs, {"id": ids[envs]})

    stored = replay.arrays["id"]
    assert (np.diff(stored[replay.sample_sequences(32, 3, rng)], axis=1) == [0, 0, 1]).all()
    present = set(map(tuple, stored[: len(replay)]))
    for direction in (1, -1):
        slots, is_valid = replay.follow_links(np.arange(len(replay)), direction)
        expected = stored[slots[:, 0]] + [0, 0, direction]
        assert is_valid[:, 1].tolist() == [tuple(row) in present for row in expected]
        assert (stored[slots[:, 1]] == expected)[is_valid[:, 1]].all()


@given(st.integers(4000, 10**6))
def test_nbytes_stays_within_max_bytes(max_bytes):
    assert max_bytes - 40 < ReplayBuffer(FIELDS, max_bytes, 1).nbytes <= max_bytes


@given(st.integers(-8, 8), st.integers(1, 5))
def test_feature_scales_match_numpy_at_any_magnitude(exponent, batches):
    values = np.random.default_rng(0).normal(5, 1, (60, 2)) * 10.0**exponent
    changes = np.where(np.arange(60)[:, None] % 6, 0, [3.0, 0.0])
    scales = FeatureScales(2)
    for rows in np.array_split(np.arange(60), batches):
        scales.update(values[rows], changes[rows])
    np.testing.assert_allclose(scales.std, values.std(0))
    np.testing.assert_allclose(scales.rms_change, [3, 1])
