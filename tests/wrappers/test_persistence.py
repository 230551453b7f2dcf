import json
import lzma
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from effectwrap import (
    AdaptiveCurriculum,
    CausalRepWrapper,
    CheckpointError,
    ControlledEffectBonus,
    InterventionCurriculum,
    Stage,
    Variable,
    freeze,
    load,
    make,
    save,
    unfreeze,
)
from effectwrap.checkpoint.encoding import MAX_BYTES
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.core.component import FORMAT_VERSION
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import (
    FAST_SETTINGS,
    make_learner_stack,
    run_random_steps,
    run_random_vec_steps,
    snapshot_state,
)

FREQUENT_UPDATE_SETTINGS = FAST_SETTINGS | {"learning_rate": 0.02, "train_every": 4}


def make_cartpole():
    return InterventionCurriculum(make("CartPole-v1"))


def collect_outputs(env):
    return [[*step[0].tolist(), step[1]] for step in run_random_steps(env, 30, seed=7)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    env = make_learner_stack(make_cartpole(), **FREQUENT_UPDATE_SETTINGS)
    run_random_steps(env, 200)
    freeze(env)
    path = tmp_path_factory.mktemp("saved") / "new directory" / "state.safetensors"
    save(env, path)
    return env, path


@pytest.mark.slow
def test_new_process_gives_the_same_outputs(saved):
    env, path = saved
    script = (
        "import json, sys; from tests.wrappers.test_persistence import *\n"
        "env = make_learner_stack(make_cartpole(), seed=9); freeze(env); load(env, sys.argv[1])\n"
        "print(json.dumps(collect_outputs(env)))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, path])
    assert json.loads(stdout) == collect_outputs(env)
    assert any(step[4]["intrinsic_reward"] > 0 for step in run_random_steps(env, 30, seed=7))


def test_load_restores_everything_that_was_saved(saved):
    other = make_learner_stack(make_cartpole(), seed=9)
    load(other, saved[1])
    save(other, saved[1].with_name("again"))
    first, second = read_checkpoint(saved[1]), read_checkpoint(saved[1].with_name("again"))
    assert set(first) == {"cen", "causalcf", "curriculum"}
    for name, (expected,) in first.items():
        assert second[name][0].description == expected.description
        np.testing.assert_equal(second[name][0].arrays, expected.arrays)


def test_pending_updates_run_once_the_replay_buffer_has_refilled(saved):
    env = make_learner_stack(make_cartpole(), checkpoint=saved[1])
    updates = env.component.learner.updates
    run_random_steps(env, 100)
    assert env.component.learner.updates == updates
    run_random_steps(env, 150)
    assert env.component.learner.updates - updates == (450 - 200) // 16 > 0


def test_vec_env_checkpoint_loads_into_a_single_env_in_another_wrapper_order(tmp_path):
    venv = VecCausalRep(
        VecControlledEffectBonus(DummyVecEnv([make_cartpole] * 3), FAST_SETTINGS), FAST_SETTINGS
    )
    run_random_vec_steps(venv, 30)
    save(venv, tmp_path / "state")
    env = ControlledEffectBonus(CausalRepWrapper(make_cartpole(), FAST_SETTINGS), FAST_SETTINGS)
    load(env, tmp_path / "state")
    assert all(
        snapshot_state(env)[name] == snapshot_state(venv)[name] for name in ("cen", "causalcf")
    )


@pytest.mark.slow
def test_learners_in_subprocesses_are_each_saved_loaded_and_frozen(tmp_path, saved):
    first, second = (
        SubprocVecEnv([lambda: make_learner_stack(make_cartpole())] * 2, "fork") for _ in range(2)
    )
    run_random_vec_steps(first, 30)
    save(first, tmp_path / "state")
    load(second, tmp_path / "state")
    assert snapshot_state(second) == snapshot_state(first)
    assert snapshot_state(first)["cen"][0] != snapshot_state(first)["cen"][1]

    load(second, saved[1])
    freeze(second)
    run_random_vec_steps(second, 30)
    assert snapshot_state(second)["cen"] == snapshot_state(saved[0])["cen"] * 2

    wide = make_learner_stack(make_cartpole(), width=24)
    save(wide, tmp_path / "wide")
    with pytest.raises(CheckpointError, match="width=24"):
        load(second, tmp_path / "wide")
    assert len(run_random_vec_steps(second, 2)) == 2  # the workers survive the error
    first.close(), second.close()


def test_freeze_stops_learning_and_unfreeze_resumes_it():
    env = make_learner_stack(make_cartpole(), **FREQUENT_UPDATE_SETTINGS)
    run_random_steps(env, 100)
    freeze(env)
    before, size = snapshot_state(env), len(env.component.learner.replay)
    steps = run_random_steps(env, 100)
    after = snapshot_state(env)
    assert all(after[name] == before[name] for name in ("cen", "causalcf"))
    assert after["curriculum"][0][0]["episodes"] == before["curriculum"][0][0]["episodes"]
    assert len(env.component.learner.replay) == size
    assert steps[0][0][4:].tolist() != steps[1][0][4:].tolist()
    unfreeze(env)
    run_random_steps(env, 50)
    assert all(snapshot_state(env)[name] != after[name] for name in after)


@pytest.mark.parametrize("wrapper", [ControlledEffectBonus, CausalRepWrapper])
def test_frozen_untrained_wrapper_raises(wrapper):
    env = wrapper(make("CartPole-v1"))
    freeze(env)
    with pytest.raises(RuntimeError, match="never trained or loaded"):
        env.reset()


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: make_learner_stack(make("Pendulum-v1")), "same spaces"),
        (
            lambda: CausalRepWrapper(
                ControlledEffectBonus(make_cartpole(), width=24), FAST_SETTINGS
            ),
            "width=16",
        ),
        (
            lambda: CausalRepWrapper(
                ControlledEffectBonus(make_cartpole(), FAST_SETTINGS), FAST_SETTINGS, size=3
            ),
            "size=16",
        ),
        (
            lambda: CausalRepWrapper(make_cartpole(), FAST_SETTINGS, mode="constant"),
            "mode='episode'",
        ),
    ],
)
def test_mismatched_checkpoint_is_rejected_and_leaves_state_unchanged(saved, make_env, message):
    env = make_env()
    before = snapshot_state(env)
    with pytest.raises(CheckpointError, match=message):
        load(env, saved[1])
    assert snapshot_state(env) == before


def test_checkpoint_without_a_learners_state_is_rejected(tmp_path):
    save(ControlledEffectBonus(make("Pendulum-v1"), FAST_SETTINGS), tmp_path / "state")
    with pytest.raises(CheckpointError, match="no saved state for this env's CausalRepWrapper"):
        load(make_learner_stack(), tmp_path / "state")


@given(st.floats(0, 1, exclude_max=True), st.booleans(), st.booleans())
@pytest.mark.slow
def test_corrupt_checkpoint_is_rejected_and_leaves_state_unchanged(
    saved, tmp_path, fraction, in_header, truncate
):
    data = bytearray(saved[1].read_bytes())
    header = int.from_bytes(data[:8], "little")  # its last bytes may be padding
    position = int(fraction * (header if in_header else len(data)))
    if truncate:
        del data[position:]
    else:
        data[position] ^= 0x11
    (tmp_path / "damaged").write_bytes(data)
    env = make_learner_stack(make_cartpole())
    before = snapshot_state(env)
    with pytest.raises(CheckpointError):
        load(env, tmp_path / "damaged")
    assert snapshot_state(env) == before


def test_foreign_newer_and_missing_files_are_rejected(tmp_path):
    arrays = {"x": np.zeros(1)}
    save_file(arrays, tmp_path / "foreign")
    save_file(arrays, tmp_path / "future", {"effectwrap": str(FORMAT_VERSION + 1)})
    (tmp_path / "oversized").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    for name, message in [
        ("foreign", "not an effectwrap"),
        ("future", "Upgrade"),
        ("oversized", "damaged"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(make_learner_stack(), tmp_path / name)
    with pytest.raises(FileNotFoundError, match="no checkpoint file"):
        load(make_learner_stack(), tmp_path / "missing")


def test_oversized_checkpoint_is_rejected_without_being_read(tmp_path):
    size = 2**40
    entry = {"cen/0/x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    header = json.dumps({"__metadata__": {"effectwrap": "1"}, **entry}).encode()
    (path := tmp_path / "oversized").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(CheckpointError, match="truncated"):
        load(make_learner_stack(), path)
    os.truncate(path, MAX_BYTES + 1)  # a sparse file, which uses no disk space
    with pytest.raises(CheckpointError, match="over 8 GiB"):
        load(make_learner_stack(), path)


def test_save_deletes_only_stale_partial_files_of_the_same_path(tmp_path):
    names = [f".a[1].x.{digit * 32}.partial" for digit in "01"] + [f".a1.x.{'0' * 32}.partial"]
    for name, time in zip(names, [(0, 0), None, (0, 0)], strict=True):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, time)
    save(make_learner_stack(), tmp_path / "a[1].x")
    assert {path.name for path in tmp_path.iterdir()} == {"a[1].x", *names[1:]}


def test_format_1_checkpoint_loads_all_components(tmp_path):
    compressed = Path("tests/fixtures/format_1.safetensors.xz").read_bytes()
    (path := tmp_path / "state").write_bytes(lzma.decompress(compressed))
    env = make_learner_stack(AdaptiveCurriculum(make("Pendulum-v1")), width=4)
    load(env, path)
    stored = {
        name: [(s.description, {k: a.tobytes() for k, a in s.arrays.items()}) for s in copies]
        for name, copies in read_checkpoint(path).items()
    }
    assert set(stored) == {"adaptive", "causalcf", "cen", "curriculum"}
    loaded = snapshot_state(env)
    # The adaptive curriculum's arrays are migrated, and tested with that component.
    assert loaded.pop("adaptive")[0][0] == stored.pop("adaptive")[0][0]
    # The bonus's counts are migrated; its network, optimizer and statistics are unchanged.
    ((description, arrays),), ((old_description, old_arrays),) = (
        loaded.pop("cen"),
        stored.pop("cen"),
    )
    unchanged = {
        k: v for k, v in old_arrays.items() if k.startswith(("network", "optimiser", "views"))
    }
    old_description["fits"]["blame"] = "'cen'"
    additions = {"factors": [1], "owed": 0, "excluded_keys": [], "fallback_scale": 0.003}
    assert description == old_description | additions
    assert len(unchanged) > 80
    assert unchanged.items() <= arrays.items()
    assert np.frombuffer(arrays["counts.events"], np.float32).any()
    # The representation gains an identity readout.
    ((description, arrays),) = loaded["causalcf"]
    assert (description.pop("direct"), description.pop("owed")) == (3, 0)
    assert [description.pop(key) for key in ("history", "robust", "annealing")] == [0, False, 0]
    added = {name: arrays.pop(name) for name in list(arrays) if name.startswith("readout.")}
    assert added.pop("readout.linear") == np.eye(16, dtype=np.float32).tobytes()
    assert not any(b"".join(added.values()))
    assert loaded == stored
    freeze(env)
    recorded_physics = [Variable("m", (0.957307,) * 2), Variable("l", (1.053117,) * 2)]
    env.get_wrapper_attr("set_stages")(Stage(recorded_physics))
    expected = json.loads(Path("tests/fixtures/format_1.json").read_text())
    np.testing.assert_allclose(
        run_random_steps(env, 5)[-1][0], expected["fifth_observation"], atol=1e-3
    )


def test_save_rejects_an_agent_file_and_an_unwrapped_env(tmp_path):
    with pytest.raises(ValueError, match="SB3 model"):
        save(make_learner_stack(), tmp_path / "agent.zip")
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "run.final")
    with pytest.raises(ValueError, match="SB3 model"):
        save(make_learner_stack(), tmp_path / "run.final")
    with pytest.raises(ValueError, match="no effectwrap wrapper"):
        save(make("CartPole-v1"), tmp_path / "state")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file size limits")
@pytest.mark.slow
def test_killed_save_leaves_the_previous_file_intact(saved, tmp_path):
    path = tmp_path / "state"
    path.write_bytes(saved[1].read_bytes())
    # The kernel kills the process as soon as it exceeds RLIMIT_FSIZE.
    script = (
        "import resource, signal, sys, effectwrap; from tests.toys import make_learner_stack\n"
        "env = make_learner_stack(); signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "effectwrap.save(env, sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True)
    assert result.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == saved[1].read_bytes()
