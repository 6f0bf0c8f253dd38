"""Several vector environments, possibly of different games, as one."""

from collections.abc import Sequence

import numpy as np

from jaxtransfer.envs.base import TimeStep, VectorEnv


class ConcatenatedEnv(VectorEnv):
    """The environments of `parts`, in order. They have equal frame shapes, and step together."""

    def __init__(self, parts: Sequence[VectorEnv]) -> None:
        self.spec = parts[0].spec
        self.num_envs = sum(part.num_envs for part in parts)
        self._parts = parts
        self._boundaries = np.cumsum([part.num_envs for part in parts[:-1]])

    def reset(self) -> TimeStep:
        return _concatenate_timesteps([part.reset() for part in self._parts])

    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        if env_ids is not None:
            raise ValueError(f"env_ids={env_ids} must be None, since all environments step.")
        for part, part_actions in zip(
            self._parts, np.split(actions, self._boundaries), strict=True
        ):
            part.send(part_actions)

    def recv(self) -> TimeStep:
        return _concatenate_timesteps([part.recv() for part in self._parts])

    def close(self) -> None:
        for part in self._parts:
            part.close()


def _concatenate_timesteps(timesteps: Sequence[TimeStep]) -> TimeStep:
    return TimeStep(*map(np.concatenate, zip(*timesteps, strict=True)))
