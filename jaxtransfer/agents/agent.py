"""The agent: connects an actor and a learner through the ring buffer.

Every method is pure and runs once per device, under the mapped axis `DEVICE_AXIS`. A device has
its own environments and its own shard of the ring buffer.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtransfer.agents.actor import ActionRepeatState, Actor
from jaxtransfer.agents.learner import Learner, LearnerState
from jaxtransfer.agents.prng import DEVICE_AXIS, Stream, derive_key
from jaxtransfer.agents.schedules import Schedules
from jaxtransfer.config import Config
from jaxtransfer.envs import EnvSpec, TimeStep
from jaxtransfer.pytrees import Params
from jaxtransfer.replay import PriorityState, RingBuffer


class AgentState(NamedTuple):
    """The whole training state."""

    learner: LearnerState
    ring: RingBuffer
    priorities: PriorityState | None
    action_repeat: ActionRepeatState
    hyperparameters: Any = None
    """In a stack, the values that differ between its runs. They are constant, and not saved."""


@dataclasses.dataclass(frozen=True)
class Agent:
    """Stores timesteps, selects actions and learns. `make_agent` builds one from a config."""

    config: Config
    spec: EnvSpec
    schedules: Schedules
    actor: Actor
    learner: Learner

    def init(self, params: Params, key: jax.Array) -> AgentState:
        """Returns the state of a run that starts from `params`, with the root key `key`."""
        num_envs = self.config.env.num_envs // jax.lax.axis_size(DEVICE_AXIS)
        frame_spec = jax.ShapeDtypeStruct(self.spec.frame_shape, self.spec.frame_dtype)
        ring = RingBuffer.init(self.learner.buffer.row_count, num_envs, frame_spec)
        return AgentState(
            learner=self.learner.init(params, key),
            ring=ring,
            priorities=self.learner.buffer.init(ring),
            action_repeat=ActionRepeatState.init(num_envs),
        )

    def step(
        self, state: AgentState, timestep: TimeStep, group: int = 0
    ) -> tuple[AgentState, jax.Array]:
        """Stores the timestep of a group of environments, and selects their actions.

        Args:
            state: The training state.
            timestep: The timestep of this device's environments in the group.
            group: The group's index, which is static. Groups are equal parts of a row and must
                step in order. `learn` requires a complete row.

        Returns:
            The new state, and the group's actions.
        """
        group_size = len(timestep.elapsed_steps)
        envs = slice(group * group_size, (group + 1) * group_size)
        # Writing before any read lets XLA update the donated ring buffer in place.
        state = self.observe(state, timestep, envs)
        return self.act(state, envs)

    def observe(self, state: AgentState, timestep: TimeStep, envs: slice) -> AgentState:
        """Stores the timestep of the environments `envs`, and counts their agent steps."""
        config = self.config.agent
        reward = jnp.asarray(timestep.reward)
        if config.clip_rewards:
            reward = reward.clip(-1, 1)
        elapsed_steps = jnp.asarray(timestep.elapsed_steps)
        terminal = timestep.terminated | (timestep.life_lost & config.life_loss_terminal)
        ring = state.ring.append(
            envs.start,
            frame=jnp.asarray(timestep.frame),
            reward=reward,
            elapsed_steps=elapsed_steps,
            last=jnp.asarray(timestep.last),
            terminal=jnp.asarray(terminal),
        )
        priorities = state.priorities
        if envs.stop == ring.num_envs:
            priorities = self.learner.buffer.mark_sampleable(ring, priorities)

        # A reset is not an agent step, and it cancels the random action in progress.
        stepped = elapsed_steps > 0
        steps = state.learner.steps + jax.lax.psum(jnp.sum(stepped, dtype=jnp.int32), DEVICE_AXIS)
        remaining_steps = state.action_repeat.remaining_steps.at[envs].multiply(stepped)
        return state._replace(
            learner=state.learner._replace(steps=steps),
            ring=ring,
            priorities=priorities,
            action_repeat=state.action_repeat._replace(remaining_steps=remaining_steps),
        )

    def act(self, state: AgentState, envs: slice = slice(0, None)) -> tuple[AgentState, jax.Array]:
        """Selects and stores the actions of the environments `envs` in the last row."""
        ring = state.ring
        env_indices = jnp.arange(ring.num_envs)[envs]
        rows = jnp.full_like(env_indices, ring.last_row)
        output, group_repeat = self.actor.select_action(
            params=state.learner.params,
            states=ring.get_states(rows, env_indices, self.learner.buffer.frame_stack),
            repeat_state=jax.tree.map(lambda field: field[envs], state.action_repeat),
            key=derive_key(state.learner.key, Stream.ACTING, ring.rows_written),
            steps=state.learner.steps,
            first_env=envs.start,
        )
        ring = ring.update_last_row(envs.start, action=output.action, value=output.value)
        action_repeat = jax.tree.map(
            lambda field, value: field.at[envs].set(value), state.action_repeat, group_repeat
        )
        return state._replace(ring=ring, action_repeat=action_repeat), output.action

    def learn(
        self, state: AgentState, is_due: jax.Array | None = None, update_count: int = 1
    ) -> AgentState:
        """Runs `update_count` updates on batches from the ring buffer, unless `is_due` is false."""
        learner_state, priorities = self.learner.learn(
            state.learner, state.ring, state.priorities, update_count, is_due
        )
        return state._replace(learner=learner_state, priorities=priorities)

    def sample_batch(self, state: AgentState) -> Any:
        """Returns a batch like that of the next update."""
        batch, _ = self.learner.sample_batch(
            state.learner, state.ring, state.priorities, state.learner.updates
        )
        return batch

    def copy_target(self, state: AgentState, is_due: jax.Array | None = None) -> AgentState:
        """Copies the online parameters to the target network, unless `is_due` is false."""
        return state._replace(learner=self.learner.copy_target(state.learner, is_due))
