"""A two-joint arm with a hidden payload, whose feedback controller needs no knowledge of it."""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from effectwrap import InterventionCurriculum, Variable
from effectwrap.core.types import Array, Env, Info

PAYLOAD = Variable("mass:load", a=(0.2, 2.0), b=(2.0, 3.0))
"""A factor on 0.5 kg."""
_LINK_LENGTH, _ENCODER_NOISE, _SUBSTEPS = 0.3, 0.002, 4


def _build_model() -> Any:
    spec = mujoco.MjSpec()
    spec.option.timestep = 0.005
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.default.geom.contype = spec.default.geom.conaffinity = 0
    body, tip = spec.worldbody.add_body(), [0, 0, -_LINK_LENGTH]
    for name, mass, torque in (("base", 0.5, 8), ("middle", 0.3, 4)):
        body.add_joint(name=name, axis=[0, 1, 0], damping=0.3, frictionloss=0.1, armature=0.01)
        capsule = mujoco.mjtGeom.mjGEOM_CAPSULE
        body.add_geom(type=capsule, fromto=[0, 0, 0, *tip], size=[0.02, 0, 0], mass=mass)
        spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT).gear[0] = torque
        body = body.add_body(pos=tip)
    body.name = "load"
    body.add_geom(size=[0.04, 0, 0], mass=0.5)
    return spec.compile()


class Arm(gym.Env[Array, Array]):
    """Holds target angles at 50 Hz. It observes noisy angles, the targets, and any velocities."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, has_velocities: bool = True) -> None:
        self.model = _build_model()
        self.data = mujoco.MjData(self.model)
        self.observation_space = spaces.Box(-np.inf, np.inf, (4 + 2 * has_velocities,))
        self._has_velocities = has_velocities

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self._targets = self.np_random.uniform(-0.8, 0.8, 2)
        self.data.qpos = self.np_random.uniform(-0.5, 0.5, 2)
        return self._read_sensors(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        self.data.ctrl = action.clip(-1, 1)
        mujoco.mj_step(self.model, self.data, _SUBSTEPS)
        reward = -float(np.abs(self.data.qpos - self._targets).sum())
        return self._read_sensors(), reward, False, False, {}

    def _read_sensors(self) -> Array:
        angles = self.np_random.normal(self.data.qpos, _ENCODER_NOISE)
        velocities = self.data.qvel if self._has_velocities else []
        return np.concatenate([angles, self._targets, velocities], dtype=np.float32)


def make_arm(has_velocities: bool = True) -> Env:
    """Return the arm, with episodes of 100 steps and a payload from space A."""
    env = gym.wrappers.TimeLimit(Arm(has_velocities), 100)
    return InterventionCurriculum(env, variables=[PAYLOAD])
