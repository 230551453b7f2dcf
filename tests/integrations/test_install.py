"""The installed package, outside the checkout, with no extras."""

import os
import shutil
import subprocess
import sys

import pytest

EXTRAS = "causal_world cv2 griddly gym matplotlib mujoco PIL pybullet ray sb3_contrib scipy shimmy"
README_EXAMPLE = f"""
import sys
sys.modules.update(dict.fromkeys({[*EXTRAS.split(), "yaml"]}))
import effectwrap
from effectwrap import CausalRepWrapper, ControlledEffectBonus, make
from stable_baselines3 import PPO
print("Imported", effectwrap.__file__, file=sys.stderr, flush=True)
env = CausalRepWrapper(ControlledEffectBonus(make("MZR")))
PPO("MultiInputPolicy", env, n_steps=40, batch_size=40, n_epochs=1).learn(40)
assert env.component.learner.updates
"""


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def read_installed_files(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["effectwrap"]
    return {path.relative_to(site): path.read_bytes() for path in site.glob("effectwrap/**/*.*")}


@pytest.mark.slow
def test_readme_example_runs_from_wheel_and_git_install_is_identical(tmp_path):
    clone, site, pip = tmp_path / "clone", tmp_path / "site", [sys.executable, "-m", "pip"]
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "results", "output")
    shutil.copytree(".", clone, ignore=ignored)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run_command(*git, *command)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run_command(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
    install = [*pip, "install", *offline, "--no-compile", "--target"]
    run_command(*install, site, *tmp_path.glob("*.whl"))
    run_command(*install, tmp_path / "from_git", f"git+{clone.as_uri()}")
    assert read_installed_files(site) == read_installed_files(tmp_path / "from_git")
    assert (site / "effectwrap" / "py.typed").exists()

    (working_directory := tmp_path / "cwd").mkdir()
    environment = os.environ | {"PYTHONPATH": str(site), "NUMBA_OPT": "0"}  # compiles faster
    result = run_command(
        sys.executable, "-c", README_EXAMPLE, cwd=working_directory, env=environment
    )
    assert result.stdout == ""
    assert result.stderr.startswith(f"Imported {site}")
    assert not list(working_directory.iterdir())
