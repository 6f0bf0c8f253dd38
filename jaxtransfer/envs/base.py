"""The interface of a vector environment."""

import abc
from typing import NamedTuple, Self

import numpy as np

MIN_IMAGE_SIZE = 21
"""An array with fewer rows or columns is a grid of cells, as in MinAtar and MiniGrid."""


class EnvSpec(NamedTuple):
    """The observations, actions and time limit of a game."""

    frame_shape: tuple[int, ...]
    frame_dtype: str
    action_names: tuple[str, ...]
    max_episode_steps: int
    has_unit_range: bool = False
    """Whether the values of a frame are declared to range from 0 to 1."""
    is_stacked: bool = False
    """Whether a frame is already a stack of observations."""
    stack_padding: str = "first_frame"
    stack_per_life: bool = False

    @property
    def has_images(self) -> bool:
        return (self.frame_dtype == "uint8" and len(self.frame_shape) > 1) or self.has_large_images

    @property
    def has_large_images(self) -> bool:
        """Whether frames are pixels, and large enough for the convolutions of the presets."""
        is_large = len(self.frame_shape) > 1 and min(self.frame_shape[:2]) >= MIN_IMAGE_SIZE
        return is_large and (self.frame_dtype == "uint8" or self.has_unit_range)


class TimeStep(NamedTuple):
    """The output of one vector step. Every field has shape `[envs, ...]`.

    The step that ends an episode returns its last frame. The next one ignores its action and
    returns the first frame of a new episode, with `elapsed_steps == 0`. That row is neither a
    transition nor an agent step.
    """

    frame: np.ndarray
    reward: np.ndarray
    """The unclipped reward of the transition into this frame."""
    elapsed_steps: np.ndarray
    """Agent steps since the episode began."""
    last: np.ndarray
    """Whether the episode ends here, by termination or by truncation."""
    terminated: np.ndarray
    life_lost: np.ndarray


class VectorEnv(abc.ABC):
    """A batch of environments that can step asynchronously, between `send` and `recv`."""

    spec: EnvSpec
    num_envs: int

    @abc.abstractmethod
    def reset(self) -> TimeStep:
        """Starts an episode in every environment."""

    @abc.abstractmethod
    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        """Starts a step in the environments `env_ids`, or in all."""

    @abc.abstractmethod
    def recv(self) -> TimeStep:
        """Waits for that step, and returns its rows in the order of `env_ids`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the environments."""

    def render(self) -> np.ndarray | None:
        """Returns an RGB image of the first environment, or None if it cannot render."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def make_first_timestep(frames: np.ndarray) -> TimeStep:
    """Returns the timestep that starts an episode at each of `frames`."""
    env_count = len(frames)
    all_false = np.zeros(env_count, bool)
    return TimeStep(
        frame=frames,
        reward=np.zeros(env_count, np.float32),
        elapsed_steps=np.zeros(env_count, np.int32),
        last=all_false,
        terminated=all_false,
        life_lost=all_false,
    )
