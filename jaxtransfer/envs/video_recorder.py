"""Records the frames of one episode of a vector environment."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from jaxtransfer.config import ProtocolConfig, games
from jaxtransfer.envs.base import TimeStep, VectorEnv
from jaxtransfer.errors import InputError

_ATARI_FRAMES_PER_SECOND = 60
_DEFAULT_STEPS_PER_SECOND = 30


def get_frame_rate(game: str, protocol: ProtocolConfig) -> Fraction:
    """Returns the video's frames per second. An Atari game is shown in real time."""
    if games.is_atari(game):
        return Fraction(_ATARI_FRAMES_PER_SECOND, protocol.frame_skip)
    return Fraction(_DEFAULT_STEPS_PER_SECOND)


class VideoRecorder(VectorEnv):
    """Wraps `env`, and passes each image of its first environment's first episode to `on_frame`."""

    def __init__(self, env: VectorEnv, on_frame: Callable[[np.ndarray], None]) -> None:
        self.spec = env.spec
        self.num_envs = env.num_envs
        self.score = 0.0
        """The score of the recorded episode."""
        self._env = env
        self._on_frame = on_frame
        self._is_recording = True

    def reset(self) -> TimeStep:
        return self._record_frame(self._env.reset())

    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        """Starts a step. `env_ids` must begin with 0 until the recorded episode ends."""
        self._env.send(actions, env_ids)

    def recv(self) -> TimeStep:
        return self._record_frame(self._env.recv())

    def close(self) -> None:
        self._env.close()

    def _record_frame(self, timestep: TimeStep) -> TimeStep:
        if self._is_recording:
            image = self._env.render()
            if image is None:
                image = _tile_channels(timestep.frame[0])
            self._on_frame(_convert_to_image(image))
            self.score += float(timestep.reward[0])
            self._is_recording = not timestep.last[0]
        return timestep


def _tile_channels(frame: np.ndarray) -> np.ndarray:
    """Returns the channels of an observation side by side, unless it is grayscale or RGB."""
    if frame.ndim < 3 or frame.shape[2:] == (3,):
        return frame
    channels = frame.reshape(*frame.shape[:2], -1)
    return channels.swapaxes(1, 2).reshape(len(frame), -1)


def _convert_to_image(array: np.ndarray) -> np.ndarray:
    """Returns a uint8 image. Floats are clipped to the range from 0 to 1."""
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"Cannot record a video: frames of shape {array.shape} are not images. "
            "Add the render mode rgb_array to the environment."
        )
    if array.dtype.kind not in "iu":
        array = 255 * array.clip(0, 1)
    return array.clip(0, 255).astype(np.uint8)
