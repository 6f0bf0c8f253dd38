"""Experience storage on the device: one ring buffer of frames, sampled as replay or as rollouts."""

from jaxtransfer.replay.base import Buffer
from jaxtransfer.replay.replay_buffer import PriorityState, ReplayBuffer, Transitions
from jaxtransfer.replay.ring_buffer import BufferEntries, RingBuffer
from jaxtransfer.replay.rollout_buffer import RolloutBatch, RolloutBuffer
from jaxtransfer.replay.sum_tree import SumTree

__all__ = [
    "Buffer",
    "BufferEntries",
    "PriorityState",
    "ReplayBuffer",
    "RingBuffer",
    "RolloutBatch",
    "RolloutBuffer",
    "SumTree",
    "Transitions",
]
