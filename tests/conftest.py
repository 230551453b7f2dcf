import multiprocessing
import os

import torch
from hypothesis import HealthCheck, settings

os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses; a fork also hangs after threaded torch
torch.set_num_threads(1)
# Otherwise each worker of a vector env would spend seconds importing these modules.
multiprocessing.set_forkserver_preload(["effectwrap", "torch._dynamo"])

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
