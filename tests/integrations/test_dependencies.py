"""Declared lower bounds, and the dependencies that the rest of `make test-oldest` does not use."""

import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image
from stable_baselines3 import A2C

from effectwrap import CausalRepWrapper, StandalonePolicy, make, sweep

ROOT = Path(__file__).parents[2]
# Too costly to run on floors.txt, so their lower bounds are the development versions.
LATEST_ONLY_EXTRAS = {"causalworld", "docs", "ray"}


def parse_versions(requirements, operator):
    return {
        (requirement.name, Version(specifier.version))
        for requirement in map(Requirement, requirements)
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def read_pins(filename):
    lines = (line.partition("#")[0] for line in (ROOT / filename).read_text().splitlines())
    return parse_versions(filter(str.strip, lines), "==")


def test_every_declared_lower_bound_is_a_tested_version():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    oldest, latest = config["build-system"]["requires"] + config["project"]["dependencies"], []
    for extra, requirements in config["project"]["optional-dependencies"].items():
        (latest if extra in LATEST_ONLY_EXTRAS else oldest).extend(requirements)
    assert parse_versions(oldest, ">=") == read_pins("floors.txt")
    assert parse_versions(latest, ">=") <= read_pins("constraints.txt")


def test_parallel_sweep_matches_serial_sweep_and_plots(tmp_path):
    """Uses joblib, cloudpickle, tqdm, Matplotlib and Pillow."""

    def balance_pole(observation):
        return int(observation @ [0, 0, 10, 0.4] > 0)

    env, values = make("CartPole-v1", max_episode_steps=60), {"action_noise": [0, 0.9]}
    serial = sweep(balance_pole, env, values, episodes=2)
    parallel = sweep(balance_pole, env, values, tmp_path / "sweep.png", episodes=2, jobs=2)
    np.testing.assert_array_equal(parallel.means, serial.means)
    assert serial.means[0] == 60 > serial.means[1]
    with Image.open(tmp_path / "sweep.png") as image:
        assert image.convert("L").getextrema() == (0, 255)


def test_onnx_export_matches_the_policy(tmp_path):
    env = CausalRepWrapper(make("Pendulum-v1"), size=2, history=1)
    policy = StandalonePolicy(A2C("MlpPolicy", env, seed=0, device="cpu").learn(40))
    policy.export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    observation = np.array([0.6, 0.8, 1], np.float32)
    memory = np.zeros(session.get_inputs()[1].shape, np.float32)
    (actions,) = session.run(["action"], {"observation": observation[None], "memory": memory})
    policy.reset()
    assert actions[0] == pytest.approx(policy(observation), abs=1e-6)
