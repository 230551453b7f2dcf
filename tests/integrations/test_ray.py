"""Grids and protocols on a private Ray instance that is bound to the loopback address."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3 import A2C

from benchmarks.runner import build_parser, load_results, run_grid
from effectwrap import evaluate_protocols, make
from tests.toys import make_learner_stack

pytestmark = pytest.mark.slow
# Ray reads these on import. Without the first, it replaces 127.0.0.1 with the external address.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {"RAY_worker_niceness": "0"}  # otherwise concurrent tests starve the workers

HEAD_NODE_SCRIPT = """
import sys, ray, ray._private.node
# Even with the dashboard and statistics off, this process would query cloud metadata servers.
ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False,
                   object_store_memory=10**8, _node_ip_address="127.0.0.1")
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def address():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    with subprocess.Popen(
        [sys.executable, "-c", HEAD_NODE_SCRIPT], env=environment, **pipes
    ) as head:
        gcs_address = head.stdout.readline().strip()
        assert gcs_address.startswith("127.0.0.1:")
        yield gcs_address
        head.communicate(timeout=60)


def test_protocol_scores_on_ray_match_a_local_run(address):
    env = make_learner_stack(make("Pendulum-v1", max_episode_steps=10))
    model = A2C("MlpPolicy", env, seed=0).learn(40)
    options = {"protocols": ["m A", "all B"], "episodes": 12, "progress": False}
    local = evaluate_protocols(model, env, **options)
    assert evaluate_protocols(model, env, address=address, **options) == local


def test_grid_retries_the_job_of_a_killed_worker(address, tmp_path):
    driver_pid, marker = os.getpid(), tmp_path / "killed"

    def measure_cell(size, seed):
        if (size, seed) == (3, 0) and os.getpid() != driver_pid and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"value": size**2 + seed}

    for directory_name, options in (("local", []), ("ray", ["--address", address])):
        parsed = build_parser("", 2).parse_args(
            ["--results", str(tmp_path / directory_name), *options]
        )
        results = run_grid("grid", measure_cell, parsed, size=[2, 3])
        assert [result["value"] for result in results] == [4, 5, 9, 10]
    assert marker.exists()
    assert load_results(tmp_path / "ray", "grid") == load_results(tmp_path / "local", "grid")


@pytest.mark.parametrize(("option", "value"), [("address", 6379), ("jobs", 0)])
def test_invalid_address_or_jobs_is_rejected(option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        evaluate_protocols(lambda _: 0, "CartPole-v1", **{option: value})
