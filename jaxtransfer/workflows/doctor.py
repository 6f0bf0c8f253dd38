"""Checks that this machine can train."""

from typing import Any

import numpy as np

from jaxtransfer import envs
from jaxtransfer.config import ProtocolConfig
from jaxtransfer.runtime import diagnostics

_GAME = "Pong"
_FRAME_COUNT = 100


def diagnose_machine() -> dict[str, Any]:
    """Checks versions, devices, memory, disk and the emulator's frames.

    Returns:
        The JSON fields of `jaxtransfer doctor`. A failed check's `detail` includes the fix.
    """
    return diagnostics.run_checks(_GAME, _sample_frames)


def _sample_frames() -> list[np.ndarray]:
    """Returns consecutive frames under a uniform random policy."""
    rng = np.random.default_rng(0)
    frames = []
    with envs.make_envs(_GAME, ProtocolConfig(), seeds=[0], threads=1) as env:
        env.reset()
        for _ in range(_FRAME_COUNT):
            env.send(rng.integers(len(env.spec.action_names), size=1))
            frames.append(env.recv().frame[0].copy())
    return frames
