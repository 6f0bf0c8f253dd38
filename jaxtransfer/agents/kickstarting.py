"""Kickstarting (Schmitt et al. 2018): an auxiliary loss toward the policy of a teacher network."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxtransfer.agents.losses import imitation_loss
from jaxtransfer.config.transfer import TuningConfig
from jaxtransfer.networks import Network, NetworkOutput
from jaxtransfer.pytrees import Params


def get_policy_temperature(network: Network, tuning: TuningConfig) -> float:
    """Returns the divisor that turns the Q-values or logits of `network` into policy logits."""
    return 1.0 if network.config.head.kind == "policy" else tuning.teacher_temperature


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The kickstarting loss, over the actions that the teacher and the student share.

    Attributes:
        tuning: The weight of the loss, its decay in agent steps, and the temperature.
        network: The teacher's network.
        action_indices: For each of the student's actions, the index of the teacher's action with
            the same name, or -1.
        student_temperature: The student's `get_policy_temperature`.
    """

    tuning: TuningConfig
    network: Network
    action_indices: tuple[int, ...]
    student_temperature: float

    def compute_loss(
        self, params: Params, states: jax.Array, student_output: NetworkOutput, steps: jax.Array
    ) -> jax.Array:
        """Computes the weighted KL divergence between the teacher's and the student's policies.

        Args:
            params: The teacher's parameters.
            states: `[batch, frame_stack, ...]`.
            student_output: The student's output on `states`.
            steps: Agent steps so far. The weight decays linearly to 0 at `tuning.teacher_steps`.

        Returns:
            The losses, `[batch]`.
        """
        chex.assert_shape(student_output.action_values, (len(states), len(self.action_indices)))
        indices = np.array(self.action_indices)
        temperature = get_policy_temperature(self.network, self.tuning)
        teacher_logits = self.network.apply(params, states).action_values / temperature
        teacher_logits = jnp.where(indices[None] >= 0, teacher_logits[:, indices], -jnp.inf)
        student_logits = student_output.action_values / self.student_temperature
        decay = jnp.maximum(1 - steps / max(int(self.tuning.teacher_steps), 1), 0)
        weight = self.tuning.teacher_weight * decay
        # The last factor bounds the gradient on a Q-value by `weight`, at any temperature.
        return weight * imitation_loss(student_logits, teacher_logits) * self.student_temperature
