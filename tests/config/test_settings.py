import numpy as np
import pytest
import yaml

from effectwrap import (
    BonusSettings,
    CausalRepWrapper,
    ControlledEffectBonus,
    RepresentationSettings,
    make,
)
from effectwrap.training.learner import count_scheduled_updates


def test_yaml_strings_are_parsed_to_typed_settings():
    raw = yaml.safe_load(
        "{learning_rate: 1e-4, replay_bytes: 1e6, mode: Constant, slots: [[0, 1], [2]],"
        " seed: None, device: CPU, frozen: 'no', size: 8.0}"
    )
    expected = CausalRepWrapper(
        make("Pendulum-v1"),
        learning_rate=0.0001,
        replay_bytes=1_000_000,
        mode="constant",
        slots=((0, 1), (2,)),
        seed=None,
        device="cpu",
        size=8,
    )
    assert (
        CausalRepWrapper(make("Pendulum-v1"), raw).component.settings == expected.component.settings
    )


def test_keywords_override_settings():
    env = ControlledEffectBonus(make("KeyDoor"), BonusSettings(scale=1, width=8), scale=2)
    assert (env.component.settings.scale, env.component.settings.width) == (2, 8)


def test_numpy_seeds_stay_exact():
    assert BonusSettings(seed=np.uint64(2**63 + 1)).seed == 2**63 + 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scale": -1}, "scale must be a finite number of at least 0"),
        ({"scale": float("nan")}, "scale must be"),
        ({"scale": "lots"}, "not 'lots'"),
        ({"scale": True}, "scale must be"),
        ({"train_every": 2.5}, "train_every must be an integer"),
        ({"sacle": 1}, "Did you mean 'scale'"),
        ({"device": "gpu"}, "such as 'cpu' or 'cuda'"),
        ({"device": "cuda:63"}, "not available here"),
        ({"frozen": "maybe"}, "true or false"),
        ({"replay_bytes": 100}, "Raise it to at least"),
        ({"replay_bytes": 1e18}, "more than this machine can allocate"),
        ({"frame_stack": 5}, "frame_stack=5 does not fit"),
    ],
)
def test_invalid_settings_raise_descriptive_errors(keywords, message):
    with pytest.raises(ValueError, match=message):
        ControlledEffectBonus(make("KeyDoor"), **keywords)


def test_update_schedule_converges_to_train_every_after_warmup():
    settings = BonusSettings(learning_starts=10, train_every=50, warmup_updates=100)
    assert [count_scheduled_updates(n, settings) for n in (9, 10)] == [0, 1]
    assert count_scheduled_updates(1_000_010, settings) == 1 + 1_000_000 // 50 + 100


@pytest.mark.parametrize(
    ("raw", "size"), [("256 MiB", 2**28), ("1.5gb", 15 * 10**8), ("9000 B", 9000), ("1e6", 10**6)]
)
def test_byte_sizes_and_integer_flags_are_parsed(raw, size):
    settings = RepresentationSettings(replay_bytes=raw, frozen=1)
    assert (settings.replay_bytes, settings.frozen) == (size, True)
    with pytest.raises(ValueError, match="a size such as '256 MiB'"):
        RepresentationSettings(replay_bytes=raw + "s")
