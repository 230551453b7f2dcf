"""Several independent causes are all found."""

import numpy as np
import pytest
from gymnasium import spaces

from effectwrap import CausalRepWrapper, fit_representation, freeze, load, make, save
from effectwrap.causalcf.segments import Segments
from tests.toys import FAST_SETTINGS, run_random_steps


def log_limbs(rng, episode_count=100, length=30):
    """Return episodes of four limbs of two joints, and each limb's hidden direction."""
    signs = rng.choice([-1.0, 1.0], (episode_count, 4))
    actions = rng.uniform(-1, 1, (length, episode_count, 8))
    states = [np.zeros((episode_count, 16))]
    for action in actions:
        velocity = 0.5 * states[-1][:, 8:] + action * signs.repeat(2, 1)
        states.append(np.hstack([0.9 * states[-1][:, :8] + velocity, velocity]))
    return np.array(states), actions, signs


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_each_of_four_reversed_limbs_is_decodable(seed):
    states, actions, signs = log_limbs(np.random.default_rng(seed))
    episodes = zip(states.swapaxes(0, 1), actions.swapaxes(0, 1), strict=True)
    boxes = spaces.Box(-np.inf, np.inf, (16,)), spaces.Box(-1, 1, (8,))
    fitted = fit_representation(episodes, *boxes, 300, seed=seed, progress=False)
    steps = Segments(states[:9], np.float32(actions[:8]), np.ones((8, len(signs)), bool))
    causes = fitted.learner.infer_causes(steps)[:, :8]
    residuals = signs - causes @ np.linalg.lstsq(causes, signs)[0]
    assert residuals.var(0).max() < 0.1


def test_checkpoint_in_mid_annealing_gives_the_same_outputs(tmp_path):
    run_random_steps(trained := CausalRepWrapper(make("Pendulum-v1"), FAST_SETTINGS), 200)
    save(trained, tmp_path / "state")
    load(
        loaded := CausalRepWrapper(make("Pendulum-v1"), FAST_SETTINGS, annealing_updates=0),
        tmp_path / "state",
    )
    for env in (trained, loaded):
        freeze(env)
    expected, actual = (run_random_steps(env, 10, seed=1)[-1][0] for env in (trained, loaded))
    np.testing.assert_array_equal(actual, expected)
