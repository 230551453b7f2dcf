"""Steps and resets the upstream world directly, with equal results and less overhead."""

import weakref
from typing import Any

import numpy as np

from effectwrap.core.types import Array
from effectwrap.envs.causalworld import package
from effectwrap.envs.causalworld.observations import ObservationLayout
from effectwrap.envs.causalworld.rewards import RewardFunction, RewardState, compute_overlap_volume
from effectwrap.envs.causalworld.scene import Scene

_ROBOT = 1  # pybullet body id
_DYNAMIC_FILTER, _STATIC_FILTER = (1, -1), (2, ~2)  # Bullet's collision groups and masks
_FINGERTIP_LINKS = (5, 10, 15)
_SHAPES_BETWEEN_RELOADS = 1000  # pybullet frees a removed body's shapes only with the whole world
# Upstream's feasibility limits. Depths of penetration are in meters.
_MAX_ROBOT_DEPTH, _MAX_BLOCK_DEPTH, _MAX_GOAL_DEPTH = 0.0095, 0.03, 0.01
_MIN_GOAL_FRACTION_IN_ARENA = 0.5


class Simulator:
    """Owns one upstream env, and its pybullet client."""

    def __init__(
        self,
        upstream: Any,
        scene: Scene,
        reward: RewardFunction | None,
        layout: ObservationLayout,
        joint_step: float | None,
    ) -> None:
        self._layout, self._joint_step = layout, joint_step
        self._bullet = package.import_dependency("pybullet")
        self._upstream, self._scene, self._reward = upstream, scene, reward
        self._task = upstream.get_task()
        self._robot, self._stage = upstream.get_robot(), upstream.get_stage()
        self.client: int = upstream._pybullet_client_full_id
        self.close = weakref.finalize(self, upstream.close)
        """Disconnects at most once, since pybullet reuses client ids for other envs."""
        self._floor_height: float = self._stage.get_floor_height()
        self._joints = self._robot._revolute_joint_ids
        gains = self._robot._position_gains, self._robot._velocity_gains, self._robot._safety_kd
        self._gains = np.transpose(gains).tolist()
        # The first reset reloads, as upstream's does: its constructor sets different inertias.
        self._shape_count = _SHAPES_BETWEEN_RELOADS
        self._task._recreation_time = 1
        self.snapshot: tuple[Any, int] | None = None

    def set_actuators(
        self, joint_offsets: Array, finger_strength: Array, finger_gain: Array
    ) -> None:
        """Set the targets' offsets, in radians, and each finger's factors on torque and action."""
        self._offsets, self._strengths = joint_offsets, np.repeat(finger_strength, 3).tolist()
        self._action_gains = np.repeat(finger_gain, 3).astype(np.float32)

    def reset(self) -> None:
        """Restore the task's default state."""
        self.free_snapshot()
        reload = self._shape_count >= _SHAPES_BETWEEN_RELOADS
        object_count = len(self._stage.get_current_object_keys())
        self._shape_count = object_count + (0 if reload else self._shape_count)
        self._robot.clear()
        self._clear_contacts()
        self._task.restore_state(self._task._default_starting_state, not reload)

    def refresh_observation(self) -> Array:
        """Read the state after a change other than `step`, as the baseline of the next reward."""
        self._task._set_task_state()
        self._template: Array = self._task.filter_structured_observations()
        scene = self._scene
        self._block_ids = [self._stage.get_object(b).get_block_ids()[0] for b in scene.blocks]
        self._goal_centers = scene.get_states(scene.goals, "cartesian_position").tolist()
        self._desired_goal = self._task.get_desired_goal()
        if self._block_ids:
            self._goal_volume = np.diff(self._desired_goal, axis=1).prod(2).sum()
            self._goal_boxes = self._desired_goal + np.array([0, 0, self._floor_height])
        state = self._robot.get_latest_full_state()
        self._angles, self._velocities = state["positions"].tolist(), state["velocities"].tolist()
        blocks = scene.get_states(scene.blocks, "cartesian_position").tolist()
        tips = state["end_effector_positions"].tolist()
        self._reward_state = RewardState(tips, self._velocities, blocks)
        return self._layout.apply_options(np.array(self._template))

    def step(self, action: Array) -> tuple[Array, float, float]:
        """Return the observation, the reward and the fractional success."""
        targets = self._compute_targets((self._action_gains * action).clip(-1, 1)) + self._offsets
        torques = self._run_controller(targets.tolist())
        self._robot._control_index += 1
        bullet, client, tips = self._bullet, self.client, []
        for (x, y, z), *_ in bullet.getLinkStates(
            _ROBOT, _FINGERTIP_LINKS, computeForwardKinematics=True, physicsClientId=client
        ):
            tips += [x, y, z - self._floor_height]
        self._robot._latest_full_state = {
            "positions": np.array(self._angles),
            "velocities": np.array(self._velocities),
            "torques": np.array(torques),
            "end_effector_positions": np.array(tips),
        }
        raw_values = [self._task._calculate_time_left(), *self._angles, *self._velocities, *tips]
        blocks = []
        for body in self._block_ids:
            (x, y, z), orientation = bullet.getBasePositionAndOrientation(body, client)
            velocity, angular_velocity = bullet.getBaseVelocity(body, client)
            blocks.append([x, y, z - self._floor_height])
            raw_values += [*blocks[-1], *orientation, *velocity, *angular_velocity]
        before, self._reward_state = self._reward_state, RewardState(tips, self._velocities, blocks)
        reward, success = self._compute_reward(before)
        observation = self._layout.build_observation(self._template, raw_values)
        return self._layout.apply_options(observation), reward * self._upstream.dt, success

    def are_goals_feasible(self, require_disjoint: bool) -> bool:
        """Return whether every goal is mostly inside the arena, and above its floor."""
        arena, boxes = self._stage.get_arena_bb()[None], np.zeros((0, 2, 3))
        for goal in self._stage.get_visual_objects().values():
            box = np.array([goal.get_bounding_box()])
            fraction = compute_overlap_volume(box, arena) / goal.get_volume()
            if fraction < _MIN_GOAL_FRACTION_IN_ARENA or box[0, 0, 2] < -_MAX_GOAL_DEPTH:
                return False
            if require_disjoint and compute_overlap_volume(box, boxes):
                return False
            boxes = np.concatenate([boxes, box])
        return True

    def are_bodies_feasible(self) -> bool:
        """Return whether no bodies overlap. This advances the physics by one step."""
        self._bullet.stepSimulation(self.client)
        return all(
            contact[8] >= -(_MAX_ROBOT_DEPTH if _ROBOT in contact[1:3] else _MAX_BLOCK_DEPTH)
            for contact in self._bullet.getContactPoints(physicsClientId=self.client)
        )

    def save_snapshot(self) -> None:
        """Store all bodies' motion, in place of any earlier snapshot."""
        self.free_snapshot()
        self.snapshot = self._task._save_pybullet_state(), self._robot.get_control_index()

    def restore_snapshot(self) -> None:
        """Restore all bodies' motion. No body may have been replaced since `save_snapshot`."""
        assert self.snapshot is not None
        state, self._robot._control_index = self.snapshot
        self._task._restore_pybullet_state(state)

    def free_snapshot(self) -> None:
        if self.snapshot:
            self._task._remove_pybullet_state(self.snapshot[0])
        self.snapshot = None

    def clone_state(self) -> dict[str, Any]:
        """Return the bodies' motion as plain data, which another simulator can restore."""
        bullet, client = self._bullet, self.client
        blocks = [
            (
                *bullet.getBasePositionAndOrientation(body, client),
                *bullet.getBaseVelocity(body, client),
            )
            for body in self._block_ids
        ]
        joints = list(self._angles), list(self._velocities)
        return {"joints": joints, "blocks": blocks, "step": self._robot.get_control_index()}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `clone_state`, and discard cached contacts."""
        bullet, client = self._bullet, self.client
        for joint, angle, velocity in zip(self._joints, *state["joints"], strict=True):
            bullet.resetJointState(_ROBOT, joint, angle, velocity, client)
        for body, (*pose, linear, angular) in zip(self._block_ids, state["blocks"], strict=True):
            bullet.resetBasePositionAndOrientation(body, *pose, client)
            bullet.resetBaseVelocity(body, linear, angular, client)
        self._clear_contacts()
        self._robot._control_index = state["step"]
        self._robot.update_latest_full_state()
        self.refresh_observation()

    def render(self, width: int, height: int) -> Array:
        """Return a (height, width, 3) RGB image from the upstream camera."""
        projection = self._bullet.computeProjectionMatrixFOV(60, width / height, 0.1, 100)
        pixels = self._bullet.getCameraImage(
            width, height, self._upstream.view_matrix, projection, physicsClientId=self.client
        )[2]
        return np.ascontiguousarray(np.asarray(pixels, np.uint8).reshape(height, width, 4)[..., :3])

    def _clear_contacts(self) -> None:
        """Clear cached contacts, which survive a state restore and would affect the next episode.

        Bullet clears them when a collision filter is set, even to its current value. Bodies are
        processed in load order, since that determines the solver's order of constraints.
        """
        links = [(_ROBOT, link, *_DYNAMIC_FILTER) for link in self._joints]
        plane, table, wall = ((body, -1, *_STATIC_FILTER) for body in (0, 2, 3))
        for arguments in (plane, *links, table, wall):
            self._bullet.setCollisionFilterGroupMask(*arguments, self.client)

    def _compute_targets(self, action: Array) -> Array:
        joints = self._robot._robot_actions
        if self._joint_step is None:
            return np.asarray(joints.denormalize_action(action))
        return np.asarray(self._angles + self._joint_step * action).clip(joints.low, joints.high)

    def _run_controller(self, targets: list[float]) -> list[float]:
        """Run upstream's PD controller and safety damping, bit for bit. Return the torques."""
        bullet, client, limit = self._bullet, self.client, self._robot._max_motor_torque
        for _ in range(self._robot.get_skip_frame()):
            forces = []
            for target, angle, velocity, (kp, kd, safety_kd), strength in zip(
                targets, self._angles, self._velocities, self._gains, self._strengths, strict=True
            ):
                force = kp * (target - angle) - kd * velocity
                force = -limit if force < -limit else limit if force > limit else force
                force -= safety_kd * velocity
                force = -limit if force < -limit else limit if force > limit else force
                forces.append(strength * force)
            bullet.setJointMotorControlArray(
                _ROBOT, self._joints, bullet.TORQUE_CONTROL, forces=forces, physicsClientId=client
            )
            bullet.stepSimulation(client)
            joints = bullet.getJointStates(_ROBOT, self._joints, client)
            self._angles, self._velocities = [j[0] for j in joints], [j[1] for j in joints]
        return [joint[3] for joint in joints]

    def _compute_reward(self, before: RewardState) -> tuple[float, float]:
        task = self._task
        if not self._block_ids:
            return float(task.get_reward()), float(task.get_info()["fractional_success"])
        boxes = [self._bullet.getAABB(body, -1, self.client) for body in self._block_ids]
        overlap = compute_overlap_volume(np.array(boxes), self._goal_boxes)
        success = float(overlap / self._goal_volume)
        options = task.get_task_params()
        if options["activate_sparse_reward"]:
            return float(task._check_preliminary_success(success)), success
        if self._reward:
            dense = self._reward(before, self._reward_state, self._goal_centers)
        else:
            terms, state = task._calculate_dense_rewards(self._desired_goal, None)
            task._update_task_state(state)
            dense = float(np.dot(terms, options["dense_reward_weights"]))
        return dense + success * options["fractional_reward_weight"], success
