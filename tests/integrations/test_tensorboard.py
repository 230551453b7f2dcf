import io

import numpy as np
import pytest
from PIL import Image
from stable_baselines3 import PPO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from effectwrap import make
from effectwrap.sb3 import EffectCallback
from tests.toys import make_learner_stack, snapshot_state


@pytest.mark.parametrize("name", ["KeyDoor", "CartPole-v1"])
@pytest.mark.slow
def test_callback_logs_scalars_and_blame_images_without_changing_state(name, tmp_path):
    states = []
    for log_directory in (str(tmp_path), None):
        env = make_learner_stack(make(name), train_every=4)
        policy = "MultiInputPolicy" if name == "KeyDoor" else "MlpPolicy"
        model = PPO(
            policy, env, n_steps=64, n_epochs=1, seed=0, tensorboard_log=log_directory, verbose=1
        )
        model.learn(128, EffectCallback())
        states.append(snapshot_state(env))
    assert states[0] == states[1]
    events = EventAccumulator(str(tmp_path / "PPO_1")).Reload()
    assert events.Scalars("effectwrap/cen_updates")[-1].value > 0
    assert events.Scalars("effectwrap/causalcf_rollout_loss")[-1].value > 0
    assert events.Tags()["images"] == ["effectwrap/blame", "effectwrap/coverage"] * (
        name == "KeyDoor"
    )
    assert events.Scalars("effectwrap/cen_coverage")[-1].value > 0.99
    for tag in events.Tags()["images"][:1]:
        image = np.array(Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)))
        colors = set(map(tuple, image[:, image.shape[1] // 2 :].reshape(-1, 3).tolist()))
        assert colors & {(51, 255, 76), (255, 51, 51)}
