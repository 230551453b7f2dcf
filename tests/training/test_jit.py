"""Compilation is announced, and the package also runs without it, as under a debugger."""

import json
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from gymnasium import spaces

from effectwrap.cen.noise import is_change
from effectwrap.training import jit
from tests.toys import Noise, Walker, make_learner_stack, run_random_steps


def collect_outputs():
    """Return the final observation and the bonuses, for vector, image and discrete observations."""
    image = spaces.Box(0, 255, (16, 16, 1), np.uint8)
    outputs = []
    for base_env in (Walker(), Noise(spaces.Dict(image=image, code=spaces.Discrete(5)))):
        env = make_learner_stack(base_env, {"scale": 1})
        steps = run_random_steps(env, 24)
        outputs += spaces.flatten(env.observation_space, steps[-1][0]).tolist()
        outputs += [info["intrinsic_reward"] for *_, info in steps]
    return outputs


@pytest.mark.slow
def test_both_wrappers_give_the_same_outputs_with_jit_disabled():
    script = "from tests.training.test_jit import *; print(json.dumps(collect_outputs()))"
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    stdout = subprocess.check_output(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    np.testing.assert_allclose(json.loads(stdout), collect_outputs(), atol=1e-3)


def test_compilation_is_announced_once(caplog, monkeypatch):
    monkeypatch.setattr(jit._NOTICE, "is_shown", False)
    numba.njit(lambda: 1)()
    assert not caplog.messages  # another library's function
    for _ in range(2):
        numba.njit(is_change.py_func)(1, 2, 0)
    assert [message.partition(" its")[0] for message in caplog.messages] == [
        "effectwrap is compiling"
    ]
