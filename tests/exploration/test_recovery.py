"""The bonus does not depend on early outliers, declared bounds, or how values are packaged."""

import tracemalloc
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from effectwrap.checkpoint.migrations.format_4 import MIGRATIONS
from effectwrap.exploration.bonus import Bonus
from effectwrap.exploration.hashing import BUCKETS, add_bucket, grow_bucket_sets
from effectwrap.exploration.settings import BonusSettings
from effectwrap.spaces.parts import Wrapping

ENV_COUNT, EPISODE_LENGTH = 16, 40
VECTOR = spaces.Box(-np.inf, np.inf, (4,))
IMAGE = spaces.Box(-np.inf, np.inf, (12, 12, 1))
ACTIONS = spaces.Box(-1, 1, (2,))
KEYS = [f"key_{index:03}" for index in range(8)]
DICT = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (1,)) for key in KEYS})


def build_bonus(space=VECTOR, action_space=ACTIONS, env_count=ENV_COUNT, **settings):
    settings = BonusSettings(record=True, width=32, **settings)
    return Bonus(space, action_space, Wrapping(), env_count, settings)


def run_random_walk(bonus, step_count, observe=lambda state, step: state, action_offset=0.0):
    """Return each step's info. The action moves features 0 and 1, and the other two are noise."""
    rng, envs, infos = np.random.default_rng(0), np.arange(bonus.num_envs), []
    for step in range(step_count):
        if step % EPISODE_LENGTH == 0:
            state = np.zeros((len(envs), 4))
            bonus.on_episode_start(envs, bonus.read_batch(observe(state, step)))
        moves = rng.uniform(-1, 1, state.shape)
        state = state + 0.1 * moves
        frames = bonus.read_batch(observe(state, step + 1))
        bonus.on_transition(envs, moves[:, :2] + action_offset, frames, np.zeros(len(envs), bool))
        infos.append(bonus.get_info(slice(None)))
    return infos


def compute_novel_fraction(infos):
    return np.mean([info["novelty"] > 0 for info in infos[-80:]])


def render_blob(state):
    offsets = np.mgrid[-1:1:12j, -1:1:12j] - state[:, :2, None, None]
    return np.exp(-8 * np.square(offsets).sum(1))[..., None]


def split_into_keys(state, step):
    return {key: state[:, [index % 4]] for index, key in enumerate(KEYS)}


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda values, step: values * (10 if step < 50 else 1),
        lambda values, step: values * (1e6 if step < 50 else 1),
        lambda values, step: values + (1000 if step < 50 else 0),
        lambda values, step: values + (1e4 if step == 0 else 0),
        lambda values, step: (values + 100) * (step > 0),
    ],
    ids=["10 times", "a million times", "offset", "large first frame", "zero first frame"],
)
@pytest.mark.parametrize(
    ("space", "render"), [(VECTOR, lambda state: state[:, [0, 1, 0, 1]]), (IMAGE, render_blob)]
)
def test_novelty_recovers_from_early_outliers(space, render, corrupt):
    def measure(transform):
        bonus = build_bonus(space, blame="none")
        infos = run_random_walk(bonus, 400, lambda state, step: transform(render(state), step))
        return compute_novel_fraction(infos)

    expected = measure(lambda values, step: corrupt(values, 1000))
    assert measure(corrupt) == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("is_outlier", [False, True])
def test_background_is_replaced_only_if_the_first_frame_is_an_outlier(is_outlier):
    bonus, grids = build_bonus(IMAGE, env_count=1), np.eye(144)[:8].reshape(8, 1, 12, 12, 1)
    grids[0] += is_outlier
    for grid in grids:
        bonus.on_episode_start(np.arange(1), frames := bonus.read_batch(grid))
        bonus.on_transition(np.arange(1), np.zeros((1, 2)), frames, np.zeros(1, bool))
    assert bonus.scorer.elements.background[:-1].sum() == 1
    assert bonus.scorer.elements.background[0] == (not is_outlier)


def test_stationary_data_causes_no_refit():
    run_random_walk(bonus := build_bonus(blame="none"), 400)
    assert bonus.learner.replay._first_sampled_row == 0
    assert (bonus.state_dict().arrays["actions.radius"] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high", "offset"), [(-1e4, 1e4, 0), (0, 1000, 30)])
def test_blame_does_not_depend_on_declared_action_bounds(low, high, offset):
    bonus = build_bonus(action_space=spaces.Box(low, high, (2,)))
    infos = run_random_walk(bonus, 600, action_offset=offset)
    rates = np.mean([info["blame"] for info in infos[-100:]], (0, 1))
    assert rates[:2].min() > 0.7
    assert rates[2:].max() < 0.2
    (loaded := build_bonus(action_space=bonus.action_encoder.space)).load_state_dict(
        bonus.state_dict()
    )
    transition = np.zeros(4), np.full(2, offset + 0.5), np.full(4, 0.05)
    np.testing.assert_array_equal(*(x.explain(*transition).controlled for x in (bonus, loaded)))


def test_migration_adds_the_declared_action_range():
    state = (bonus := build_bonus()).state_dict()
    arrays = {name: x for name, x in state.arrays.items() if not name.startswith("actions.")}
    arrays |= dict.fromkeys(("scale.means", "scale.costs"), np.zeros(4))
    migrated = MIGRATIONS[bonus.name](bonus, replace(state, arrays=arrays)).arrays
    expected = state.arrays | {"views.0.steps_per_scale": 0}  # it keeps its narrower bins
    np.testing.assert_equal({name: migrated[name] for name in state.arrays}, expected)


def test_dict_of_many_keys_gives_the_novelty_of_one_vector():
    vector_bonus = build_bonus(spaces.Box(-np.inf, np.inf, (8,)))
    expected = run_random_walk(vector_bonus, 30, lambda state, step: np.tile(state, 2))
    actual = run_random_walk(build_bonus(DICT), 30, split_into_keys)
    for info, expected_info in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(info["novelty"], expected_info["novelty"])
        blame = np.hstack([info["blame"][key] for key in KEYS])
        np.testing.assert_array_equal(blame, expected_info["blame"])


def test_checkpoint_with_one_part_per_key_loads_and_gives_the_same_explanations(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("effectwrap.spaces.merging._MIN_MERGED_LEAVES", 100)
        run_random_walk(unmerged := build_bonus(DICT), 10, split_into_keys)
    (loaded := build_bonus(DICT)).validate_state(state := unmerged.state_dict())
    loaded.load_state_dict(state)
    transition = DICT.sample(), ACTIONS.sample(), DICT.sample()
    np.testing.assert_equal(*(vars(x.explain(*transition)) for x in (loaded, unmerged)))
    loaded.frozen = unmerged.frozen = True
    np.testing.assert_equal(*(run_random_walk(x, 3, split_into_keys) for x in (loaded, unmerged)))


@pytest.mark.parametrize(
    ("space", "render", "max_bytes"),
    [
        (VECTOR, lambda state: state, 3000),
        (IMAGE, lambda state: render_blob(state) > 0.5, 20_000),
        (IMAGE, render_blob, 60_000),
    ],
)
def test_memory_per_env_is_proportional_to_the_observation(space, render, max_bytes):
    def measure_bytes(env_count):
        bonus = build_bonus(space, env_count=env_count, blame="none", replay_bytes=2**22)
        run_random_walk(bonus, 90, lambda state, step: render(state))
        bonus.learner.replay = None  # has a fixed limit
        tracemalloc.start()
        clone = deepcopy(bonus)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        del clone
        return size

    assert (measure_bytes(65) - measure_bytes(1)) / 64 < max_bytes


def test_bucket_set_keeps_its_members_while_it_grows_into_a_bitset():
    tables, expected = np.zeros((1, 16), np.uint32), set()
    for bucket in np.random.default_rng(0).integers(BUCKETS, size=40_000).tolist():
        assert add_bucket(tables[0], bucket) == (bucket not in expected)
        expected.add(bucket)
        tables = grow_bucket_sets(tables, len(expected))
    assert tables.nbytes == BUCKETS // 8
    assert not any(add_bucket(tables[0], bucket) for bucket in expected)
