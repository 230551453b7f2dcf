"""What CEN learns on KeyDoor with default settings, on one seed in each precision."""

import numpy as np
import pytest

from effectwrap import ControlledEffectBonus, collect, fit_cen, freeze, make, save
from effectwrap.envs.keydoor import AGENT
from effectwrap.exploration.rewards import DEFAULT_SCALE
from tests.exploration.helpers import collect_bonuses, force_precision
from tests.toys import FAST_SETTINGS, get_weights, run_random_steps, snapshot_state

pytestmark = pytest.mark.slow
STAY, LEFT, RIGHT, UP, DOWN = range(5)
CASES = [(0, "float32"), (1, "bfloat16")]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"seed{case[0]}-{case[1]}")
def seed(request):
    """The training seed. The case's precision is forced while this fixture is active."""
    value, precision = request.param
    with force_precision(precision):
        yield value


@pytest.fixture(scope="module")
def maze(seed):
    env = ControlledEffectBonus(make("KeyDoor"), seed=seed)
    run_random_steps(env, 6000, seed)
    freeze(env)
    return env


@pytest.fixture(scope="module")
def converged_maze(maze, seed, tmp_path_factory):
    """A copy of `maze` after further training at an annealed learning rate.

    At the constant online rate, the masks converge but the effects' magnitudes keep fluctuating.
    """
    save(maze, path := tmp_path_factory.mktemp("keydoor") / "state.safetensors")
    data = collect(make("KeyDoor"), 2000, seed=seed, progress=False)
    save(fit_cen(data, 300, checkpoint=path, progress=False), path)
    return ControlledEffectBonus(make("KeyDoor"), record=True, checkpoint=path)


def test_online_masks_match_the_ground_truth(maze):
    world, rng = maze.unwrapped, np.random.default_rng(0)
    observation, _ = maze.reset(seed=1)
    hits = blamed = true = changed = 0
    for action in rng.integers(5, size=150):
        after = maze.step(action)[0]
        mask, truth = maze.explain(observation, action, after).mask, world.controlled_mask()
        hits, blamed, true = hits + (mask & truth).sum(), blamed + mask.sum(), true + truth.sum()
        changed += (after != observation).sum()
        observation = after
    assert 2 * true / (true + changed) < 0.4
    assert 2 * hits / (blamed + true) > 0.9


def test_controlled_effect_has_zero_mean_over_actions(maze):
    observation, _ = maze.reset(seed=1)
    initial_state = snapshot_state(maze)
    for move in np.random.default_rng(0).integers(1, 5, size=40):
        after = maze.step(move)[0]
        effects = [maze.explain(observation, action, after).controlled for action in range(5)]
        np.testing.assert_allclose(np.mean(effects, 0), 0, atol=1e-5)
        observation = after
    assert snapshot_state(maze) == initial_state


def test_controlled_effect_has_the_expected_sign_and_magnitude(converged_maze):
    env = make("KeyDoor")
    observation, vacated, entered = env.reset(seed=1)[0], [], []
    for move in np.random.default_rng(0).integers(1, 5, size=40):
        after = env.step(move)[0]
        effect = converged_maze.explain(observation, move, after).controlled[AGENT]
        vacated += effect[after[AGENT] < observation[AGENT]].tolist()
        entered += effect[after[AGENT] > observation[AGENT]].tolist()
        observation = after
    # One action in five enters a particular cell: the effect there is 1, and the normal effect 0.2.
    assert np.mean(entered) == pytest.approx(0.8, abs=0.3)
    assert np.mean(vacated) < 0


def test_recorded_blame_matches_the_network_mask_after_training(converged_maze):
    env = converged_maze
    observation, matches = env.reset(seed=1)[0], []
    for action in np.random.default_rng(0).integers(5, size=150):
        after, *_, info = env.step(action)
        matches.append((info["blame"] == env.explain(observation, action, after).mask).all())
        observation = after
    assert np.mean(matches) > 0.9


def test_distractor_motion_is_not_rewarded(maze):
    assert np.count_nonzero(collect_bonuses(maze, [STAY] * 100)) <= 1


def test_revisits_are_not_rewarded_until_the_next_episode(maze):
    actions = [RIGHT, LEFT] * 20
    first = collect_bonuses(maze, actions)
    assert first[0] > 0
    assert np.count_nonzero(first[4:]) <= 1
    assert collect_bonuses(maze, actions).tolist() == first.tolist()


def test_rarely_visited_states_have_a_higher_bonus(maze):
    path = collect_bonuses(maze, [DOWN] * 3 + [RIGHT] * 7)
    assert path[-3:].min() > path[:3].max()


def test_metrics_are_in_the_expected_ranges(maze):
    metrics = maze.component.get_metrics()
    assert 0.05 < metrics["blamed_share"] < 0.25  # one agent among six spiders
    assert 0 < metrics["novelty"] < 1
    assert metrics["scale"] == DEFAULT_SCALE


def test_rounded_float32_kernels_reproduce_bfloat16_training():
    def train_weights(precision, fast):
        with force_precision(precision, fast=fast):
            run_random_steps(env := ControlledEffectBonus(make("KeyDoor"), FAST_SETTINGS), 100)
        return get_weights(env)

    expected = train_weights("bfloat16", fast=False)
    rounded_error = np.abs(train_weights("bfloat16", fast=True) - expected).mean()
    float32_error = np.abs(train_weights("float32", fast=False) - expected).mean()
    assert rounded_error < float32_error / 2
