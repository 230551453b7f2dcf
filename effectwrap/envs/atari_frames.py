"""The standard preprocessing of Atari frames (Machado and others, 2018), without OpenCV."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from effectwrap.core.types import Action, Array, Info
from effectwrap.envs.resize import resize_image


class AtariFrames(gym.Wrapper[Array, Any, Array, Any], RecordConstructorArgs):
    """Applies no-op resets, frame skipping, max pooling over two frames, and resizing.

    Transitions equal those of Gymnasium's `AtariPreprocessing`, and pixels differ by at most 1.
    The inner env must have `frameskip=1`.
    """

    def __init__(
        self, env: gym.Env[Array, Any], noop_max: int, frame_skip: int, screen_size: int
    ) -> None:
        RecordConstructorArgs.__init__(
            self, noop_max=noop_max, frame_skip=frame_skip, screen_size=screen_size
        )
        super().__init__(env)
        self.noop_max, self.frame_skip, self._size = noop_max, frame_skip, screen_size
        shape = env.observation_space.shape or ()
        resized_shape = (screen_size, screen_size, *shape[2:])
        self.observation_space = spaces.Box(0, 255, resized_shape, np.uint8)
        self.obs_buffer = [np.zeros(shape, np.uint8) for _ in range(2)]
        """The last frame of a step, and the one before it."""
        game: Any = env.unwrapped
        self._noop: Any = np.zeros(3, np.float32) if game.continuous else 0
        if "NOOP" not in game.get_action_meanings():
            self.noop_max = 0  # as in Backgammon, where any action would be a move

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        frame, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.noop_max and self.np_random.integers(1, self.noop_max + 1)):
            frame, _, terminated, truncated, step_info = self.env.step(self._noop)
            info |= step_info
            if terminated or truncated:
                frame, info = self.env.reset(seed=seed, options=options)
        self.obs_buffer = [frame, np.zeros_like(frame)]
        return self._compute_observation(), info

    def step(self, action: Action) -> tuple[Array, float, bool, bool, Info]:
        total_reward = 0.0
        for remaining_frames in reversed(range(self.frame_skip)):
            frame, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            if terminated or truncated:
                break
            if remaining_frames < len(self.obs_buffer):
                self.obs_buffer[remaining_frames] = frame
        return self._compute_observation(), total_reward, terminated, truncated, info

    def _compute_observation(self) -> Array:
        self.obs_buffer[0] = np.maximum(*self.obs_buffer)
        frame = resize_image(self.obs_buffer[0], self._size, self._size)
        return np.rint(frame).astype(np.uint8, "C")
