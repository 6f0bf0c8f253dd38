"""Compiles several runs of equal shapes as one program, with `jax.vmap` over the runs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtransfer.agents.agent import Agent, AgentState
from jaxtransfer.agents.sharding import REPLICATED, ShardedAgent, get_state_specs
from jaxtransfer.envs import TimeStep


class StackedAgent(ShardedAgent):
    """A `ShardedAgent` whose state has a leading axis of runs. It uses a single host.

    Args:
        agent: The agent of any of the runs. They all have its shapes and update schedule.
        devices: The devices over which each run is sharded.
        run_count: The number of runs.
        agent_fn: Builds a run's agent from its traced part of `hyperparameters`.
        hyperparameters: A pytree of arrays `[runs, ...]`.
    """

    def __init__(
        self,
        agent: Agent,
        devices: Sequence[Any],
        run_count: int,
        agent_fn: Callable[[Any], Agent],
        hyperparameters: Any,
    ) -> None:
        self.run_count = run_count
        self._agent_fn = agent_fn
        self._hyperparameters = hyperparameters
        super().__init__(agent, devices)
        shardings = jax.tree.map(
            lambda spec: NamedSharding(self.mesh, spec), _add_run_axis(get_state_specs(agent))
        )
        self._allocate_state = jax.jit(self._make_zero_state, out_shardings=shardings)
        self._insert_run = jax.jit(_insert_run, donate_argnums=0, out_shardings=shardings)

    def with_hyperparameters(self, hyperparameters: Any) -> Self:
        """Returns these compiled methods for other values of the same shapes."""
        shared = copy.copy(self)
        shared._hyperparameters = hyperparameters
        return shared

    def get_run_state[T](self, state: T, index: int) -> T:
        run_state: T = _extract_run(state, index)
        return run_state

    def set_run_state(self, state: AgentState | None, index: int, value: AgentState) -> AgentState:
        if state is None:
            state = self._allocate_state(value, self._hyperparameters)
        new_state: AgentState = self._insert_run(state, index, value)
        return new_state

    def _make_zero_state(self, run_state: AgentState, hyperparameters: Any) -> AgentState:
        state: AgentState = jax.tree.map(
            lambda leaf: jnp.zeros((self.run_count, *leaf.shape), leaf.dtype), run_state
        )
        return state._replace(hyperparameters=hyperparameters)

    def _call_step_fn(
        self, state: AgentState, timestep: TimeStep, group: int
    ) -> tuple[AgentState, jax.Array]:
        fields = (field.reshape(self.run_count, -1, *field.shape[1:]) for field in timestep)
        return super()._call_step_fn(state, TimeStep(*fields), group)

    def _map_method(self, method: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        def call_method(state: AgentState, *arguments: Any) -> Any:
            return method(self._agent_fn(state.hyperparameters), state, *arguments)

        in_specs, out_specs = _add_run_axis((in_specs, out_specs))
        return self.shard_map(jax.vmap(call_method), in_specs, out_specs)

    def _compile_conditional_method(self, method: Callable[..., AgentState], specs: Any) -> Any:
        """Runs differ in their reset rows, and so in the vector step at which a call is due."""
        return self._compile_method(method, (specs, REPLICATED), specs)


def _add_run_axis(specs: Any) -> Any:
    return jax.tree.map(lambda spec: P(None, *spec) if spec else spec, specs)


@jax.jit
def _extract_run(tree: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _insert_run(state: AgentState, index: jax.Array, value: AgentState) -> AgentState:
    new_state: AgentState = jax.tree.map(
        lambda leaf, run_leaf: jax.lax.dynamic_update_index_in_dim(leaf, run_leaf, index, 0),
        state._replace(hyperparameters=None),
        value,
    )
    return new_state._replace(hyperparameters=state.hyperparameters)
