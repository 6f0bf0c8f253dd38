"""Hyperparameters and update counts as functions of agent steps.

No schedule depends on the number of environments or devices.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxtransfer.config import Config


class Schedules:
    """The schedules of one run.

    Args:
        config: Durations given as fractions refer to `config.steps`.
        learning_rate: Replaces `agent.learning_rate`, and may be traced.
        exploration_scale: Replaces `tuning.explore`, and may be traced.
    """

    def __init__(
        self, config: Config, learning_rate: Any = None, exploration_scale: Any = None
    ) -> None:
        self.config = config.resolve_durations(config.steps)
        self._learning_rate = config.agent.learning_rate if learning_rate is None else learning_rate
        self._exploration_scale = exploration_scale
        if exploration_scale is None:
            self._exploration_scale = config.tuning.explore

    @property
    def warmup_steps(self) -> int:
        """Agent steps of uniformly random actions before the first update."""
        return self.config.replay.warmup_steps if self.config.replay else 0

    @property
    def batch_size(self) -> int:
        """Samples per update, over all devices."""
        rollout = self.config.rollout
        if rollout:
            return rollout.length * self.config.env.num_envs // rollout.minibatches
        assert self.config.agent.batch_size
        return self.config.agent.batch_size

    def get_epsilon[T: (jax.Array, np.ndarray)](self, steps: T) -> T:
        """Returns epsilon: 1 during warm-up, and then a decay scaled by `tuning.explore`."""
        exploration = self.config.exploration
        end = exploration.epsilon_end
        reduction = (1 - self._exploration_scale) * (exploration.epsilon_start - end)
        start = exploration.epsilon_start - reduction
        elapsed_steps = steps - self.warmup_steps
        if exploration.decay == "exponential":
            epsilon = _decay_exponentially(start, end, steps, exploration.decay_steps)
        else:
            epsilon = _interpolate_linearly(start, end, elapsed_steps, exploration.decay_steps)
        return epsilon.clip(min=elapsed_steps < 0)

    def get_learning_rate[T: (jax.Array, np.ndarray)](self, steps: T) -> T:
        """Returns the learning rate, which decays linearly to the fraction `agent.decay_to`."""
        agent = self.config.agent
        decay = _interpolate_linearly(1, agent.decay_to, steps, agent.decay_steps)
        return self._learning_rate * decay

    def get_importance_exponent(self, steps: jax.Array) -> jax.Array:
        """Returns the exponent of the importance weights, which anneals after warm-up."""
        replay = self.config.replay
        if replay is None:
            return jnp.float32(0)
        elapsed_steps = steps - self.warmup_steps
        return _interpolate_linearly(
            replay.importance_start, replay.importance_end, elapsed_steps, replay.importance_steps
        )

    def count_updates(self, steps: ArrayLike, rows: ArrayLike) -> np.ndarray:
        """Returns the number of updates due after `steps` agent steps and `rows` vector steps."""
        rollout = self.config.rollout
        if rollout:
            rollout_count = (np.maximum(rows, 1) - 1) // rollout.length
            return rollout_count * rollout.epochs * rollout.minibatches
        assert self.config.replay
        learning_steps = np.maximum(steps, self.warmup_steps) - self.warmup_steps
        return (learning_steps * self.config.replay.ratio / self.batch_size).astype(np.int64)

    def count_target_updates(self, steps: ArrayLike) -> np.ndarray:
        """Returns the number of target network updates due after `steps` agent steps."""
        period = self.config.agent.target_period_steps
        return np.floor_divide(steps, period) if period else np.zeros_like(steps)


def _interpolate_linearly[T: (jax.Array, np.ndarray)](
    start: float, end: float, steps: T, duration: int | str
) -> T:
    """Returns the value at `steps` of a linear schedule that is constant outside `duration`.

    Unlike `optax.linear_schedule`, it keeps NumPy input on the host, so logging epsilon does not
    dispatch to a device.
    """
    return start + (end - start) * (steps / max(int(duration), 1)).clip(0, 1)


def _decay_exponentially[T: (jax.Array, np.ndarray)](
    start: float, end: float, steps: T, time_constant: int | str
) -> T:
    """Returns the value at `steps`, whose distance to `end` shrinks by e per `time_constant`."""
    return end + (start - end) * math.e ** (-steps / max(int(time_constant), 1))
