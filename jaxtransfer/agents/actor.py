"""Action selection with temporally extended epsilon-greedy exploration (Dabney et al. 2021)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from jaxtransfer.agents.network_fn import NetworkFn
from jaxtransfer.agents.prng import fold_in_device_index
from jaxtransfer.pytrees import Params


class ActionRepeatState(NamedTuple):
    """Each environment's last random action, and the number of steps left to repeat it."""

    action: jax.Array
    remaining_steps: jax.Array

    @classmethod
    def init(cls, num_envs: int) -> Self:
        return cls(jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, jnp.int32))


class ActorOutput(NamedTuple):
    action: jax.Array
    value: jax.Array
    """The network's value estimate for each state."""


@dataclasses.dataclass(frozen=True)
class Actor:
    """Selects actions for one device's environments.

    Attributes:
        network_fn: The forward pass.
        num_actions: The size of the action space.
        stochastic_policy: Whether to sample from the network's logits, or take their argmax.
        epsilon_schedule: Maps agent steps to the probability of starting a random action.
        max_repeat_steps: The maximum duration of a random action. 1 is plain epsilon-greedy.
    """

    network_fn: NetworkFn
    num_actions: int
    stochastic_policy: bool
    epsilon_schedule: Callable[[jax.Array], jax.Array]
    max_repeat_steps: int

    def select_action(
        self,
        params: Params,
        states: jax.Array,
        repeat_state: ActionRepeatState,
        key: jax.Array,
        steps: jax.Array,
        first_env: int = 0,
    ) -> tuple[ActorOutput, ActionRepeatState]:
        """Selects an action for each environment of a group.

        Args:
            params: The online network's parameters.
            states: `[envs, frame_stack, ...]`.
            repeat_state: The random actions in progress in these environments.
            key: A PRNG key that is the same for all groups and devices.
            steps: Agent steps so far.
            first_env: The index of the group's first environment. Groups share the parameter
                noise, and explore independently.

        Returns:
            The actions with the values of `states`, and the new `repeat_state`.
        """
        network_key, policy_key, exploration_key = jax.random.split(key, 3)
        if first_env:
            policy_key = jax.random.fold_in(policy_key, first_env)
            exploration_key = jax.random.fold_in(exploration_key, first_env)
        output = self.network_fn(params, states, network_key)
        if self.stochastic_policy:
            policy_action = jax.random.categorical(
                fold_in_device_index(policy_key), output.action_values
            )
        else:
            policy_action = output.action_values.argmax(axis=-1)
        action, repeat_state = sample_epsilon_greedy(
            fold_in_device_index(exploration_key),
            repeat_state,
            policy_action,
            self.epsilon_schedule(steps),
            self.num_actions,
            self.max_repeat_steps,
        )
        return ActorOutput(action, output.value), repeat_state


def sample_epsilon_greedy(
    key: jax.Array,
    repeat_state: ActionRepeatState,
    greedy_action: jax.Array,
    epsilon: jax.Array,
    num_actions: int,
    max_repeat_steps: int,
) -> tuple[jax.Array, ActionRepeatState]:
    """Samples epsilon-greedy actions, and repeats each random one for a heavy-tailed duration.

    Args:
        key: A PRNG key.
        repeat_state: The random actions in progress.
        greedy_action: `[envs]`, the action to take when not exploring.
        epsilon: The probability of starting a random action where none is in progress.
        num_actions: The size of the action space.
        max_repeat_steps: The maximum duration of a random action.

    Returns:
        The actions `[envs]`, and the new `repeat_state`.
    """
    chex.assert_equal_shape([greedy_action, *repeat_state])
    uniforms = jax.random.uniform(key, (3, len(greedy_action)), jnp.float32)
    start_uniform, action_uniform, duration_uniform = uniforms
    starts = (repeat_state.remaining_steps == 0) & (start_uniform < epsilon)
    # floor(1 / u) equals n with probability 1 / (n (n + 1)).
    duration = jnp.minimum(1 / (1 - duration_uniform), max_repeat_steps).astype(jnp.int32)
    remaining_steps = jnp.where(starts, duration, repeat_state.remaining_steps)
    sampled_action = (action_uniform * num_actions).astype(jnp.int32)
    random_action = jnp.where(starts, sampled_action, repeat_state.action)
    action = jnp.where(remaining_steps > 0, random_action, greedy_action)
    return action, ActionRepeatState(random_action, jnp.maximum(remaining_steps - 1, 0))
