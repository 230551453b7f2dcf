"""Updates are skipped while they gain nothing."""

import numpy as np
import pytest

from effectwrap import ControlledEffectBonus
from effectwrap.core.transitions import Transitions
from effectwrap.exploration.bonus import Bonus
from effectwrap.spaces.parts import Wrapping
from effectwrap.training.schedule import UpdateSchedule
from tests.toys import Walker


@pytest.mark.parametrize("max_stride", [1, 2, 4])
def test_update_rate_falls_on_a_plateau_and_recovers_when_the_loss_changes(max_stride):
    schedule = UpdateSchedule()

    def compute_update_fraction(losses):
        return np.mean([schedule.should_update(loss, max_stride) for loss in losses][-100:])

    assert compute_update_fraction(np.geomspace(10, 1, 300)) == 1
    assert compute_update_fraction([1] * 500) == 1 / max_stride
    assert compute_update_fraction(np.geomspace(30, 1, 500)) == 1


@pytest.mark.parametrize("env_count", [8, 32, 128])
def test_updates_per_step_on_a_plateau_do_not_grow_with_the_envs(env_count, monkeypatch):
    env = ControlledEffectBonus(Walker(), warmup_updates=0, train_every=8, replay_bytes="1 MiB")
    spaces, settings = (env.observation_space, env.action_space), env.component.settings
    learner, calls = Bonus(*spaces, Wrapping(), env_count, settings).learner, []
    learner.losses = {"effect": 1.0}
    monkeypatch.setattr(learner, "update", lambda: calls.append(step))
    frames = [np.zeros((env_count, 1, *env.observation_space.shape))]
    actions = np.zeros((env_count, learner.action_encoder.size), np.float32)
    for step in range(300):  # noqa: B007
        learner.learn(Transitions(np.arange(env_count), frames, actions, frames))
    assert sum(step >= 200 for step in calls) == 50
