"""The training loop. The host steps environments and counts; all other work is on the devices."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtransfer.agents import AgentState, LearnerState, ShardedAgent
from jaxtransfer.agents.sharding import get_local_shard
from jaxtransfer.envs import Episode, EpisodeTracker, VectorEnv


class LoopStep(NamedTuple):
    """One run of a stack after one vector step. Its arrays are valid until the loop resumes."""

    steps: int
    updates: int
    episodes: list[Episode]
    """The episodes that ended at this step, on any host."""
    stop_requested: bool
    """Whether any host has requested a stop."""
    sharded_agent: ShardedAgent
    stack_state: AgentState
    run_index: int

    @property
    def learner(self) -> LearnerState:
        return self.sharded_agent.get_run_state(self.stack_state.learner, self.run_index)

    @property
    def state(self) -> AgentState:
        """In a stack of several runs, each access copies the run's ring buffer."""
        return self.sharded_agent.get_run_state(self.stack_state, self.run_index)

    def sample_batch(self) -> Any:
        """Returns a training batch of the run. It changes no state."""
        batches = self.sharded_agent.sample_batch(self.stack_state)
        return self.sharded_agent.get_run_state(batches, self.run_index)


def run_training_loop(
    sharded_agent: ShardedAgent,
    state: AgentState,
    *env_groups: VectorEnv,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[list[LoopStep]]:
    """Resets `env_groups` and yields a `LoopStep` for each run at each vector step, indefinitely.

    Every host counts the timesteps of all hosts, so all make the same calls and yield the same
    counts.

    Args:
        sharded_agent: The compiled agent of a stack of one or more runs.
        state: The training state to continue from, which is donated. Runs that learn from
            rollouts must be at the same row of their rollout.
        *env_groups: One or two equal groups of this host's environments, each run after run. With
            two, one steps while the actions of the other are computed.
        should_stop: Polled at every step. The result is shared between hosts and reported in
            the `LoopStep`; ending the iteration is left to the caller.
    """
    config = sharded_agent.agent.config
    schedules = sharded_agent.agent.schedules
    options = sharded_agent.options
    run_count = sharded_agent.run_count
    steps, updates, rows = (
        np.array(counter, np.int64, ndmin=1)
        for counter in (state.learner.steps, state.learner.updates, state.ring.rows_written)
    )
    target_updates = schedules.count_target_updates(steps)
    group_size = config.env.num_envs // len(env_groups)
    episode_trackers = [EpisodeTracker(run_count * group_size) for _ in env_groups]
    receive_fns = [envs.reset for envs in env_groups]

    while True:
        rows += 1
        episodes: list[list[Episode]] = [[] for _ in range(run_count)]
        # A rollout is on-policy, so its first actions are selected after the pending updates.
        new_rollout = config.rollout and (schedules.count_updates(steps, rows) > updates).any()
        for group, envs in enumerate(env_groups):
            timestep = receive_fns[group]()
            receive_fns[group] = envs.recv
            state, actions, timestep, stop_requested = sharded_agent.step(
                state, timestep, should_stop(), group
            )
            steps += (timestep.elapsed_steps > 0).reshape(run_count, -1).sum(axis=1)
            ended = episode_trackers[group].record_timestep(timestep)
            for env_index, episode in zip(np.flatnonzero(timestep.last), ended, strict=True):
                episodes[env_index // group_size].append(episode)
            if envs is not env_groups[-1] and not new_rollout:
                envs.send(get_local_shard(actions).ravel())

        max_updates = schedules.count_updates(steps, rows) - options.updates_per_call
        while (is_due := updates <= max_updates).any():
            if not options.queues_updates:
                jax.block_until_ready(state.learner.updates)
            state = sharded_agent.learn(state, is_due)
            updates += options.updates_per_call * is_due
        due_target_updates = schedules.count_target_updates(steps)
        if (is_due := due_target_updates > target_updates).any():
            state = sharded_agent.copy_target(state, is_due)
            target_updates = due_target_updates

        # Dispatch is asynchronous, and sending blocks only on the actions. So the devices run the
        # updates while the environments step.
        if new_rollout:
            state, actions = sharded_agent.act(state)
            shard_count = run_count * len(sharded_agent.mesh.local_devices)
            _send_row_actions(actions, env_groups, shard_count)
        else:
            env_groups[-1].send(get_local_shard(actions).ravel())
        run_values = zip(steps.tolist(), updates.tolist(), episodes, strict=True)
        yield [
            LoopStep(*values, stop_requested, sharded_agent, state, index)
            for index, values in enumerate(run_values)
        ]


def _send_row_actions(
    actions: jax.Array, env_groups: Sequence[VectorEnv], shard_count: int
) -> None:
    """Sends the actions of a whole row, in which each shard holds a part of every group."""
    local_actions = get_local_shard(actions).reshape(shard_count, len(env_groups), -1)
    for group, envs in enumerate(env_groups):
        envs.send(local_actions[:, group].ravel())
