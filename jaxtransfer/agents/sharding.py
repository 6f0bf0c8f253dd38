"""Compiles an agent's per-device functions over a device mesh, with the state donated."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtransfer.agents import backend_options
from jaxtransfer.agents.agent import Agent, AgentState
from jaxtransfer.agents.prng import DEVICE_AXIS
from jaxtransfer.agents.schedules import Schedules
from jaxtransfer.config import Config
from jaxtransfer.envs import TimeStep
from jaxtransfer.errors import InputError
from jaxtransfer.replay import PriorityState, RingBuffer

REPLICATED = P()
BY_ENV = P(DEVICE_AXIS)
"""For arrays `[envs, ...]`."""
ROWS_BY_ENV = P(None, DEVICE_AXIS)
"""For arrays `[rows, envs, ...]`."""


def select_devices(config: Config) -> Sequence[Any]:
    """Returns `count_devices` devices, ordered by host. Every host contributes the same number."""
    host_count = jax.process_count()
    devices_by_host = [jax.local_devices(index) for index in range(host_count)]
    device_count = count_devices(config, host_count, min(map(len, devices_by_host)))
    count_per_host = device_count // host_count
    return [device for devices in devices_by_host for device in devices[:count_per_host]]


def count_devices(config: Config, host_count: int, devices_per_host: int) -> int:
    """Returns `config.devices`, or if that is 0, the most devices that divide the work evenly.

    Raises:
        InputError: If there are too few devices, or their number or the number of hosts does not
            divide the environments and the batch.
    """
    available_count = host_count * devices_per_host
    batch_size = Schedules(config).batch_size
    common_divisor = math.gcd(config.env.num_envs, batch_size)
    batch_name = "agent.batch_size" if config.replay else "the rollout's minibatch size"
    sizes = f"env.num_envs={config.env.num_envs} and {batch_name}={batch_size}"
    if config.devices > available_count:
        raise InputError(f"devices={config.devices}, but JAX finds only {available_count}.")
    if config.devices and common_divisor % config.devices:
        raise InputError(f"devices={config.devices} must divide {sizes}.")
    if common_divisor % host_count:
        raise InputError(f"The {host_count} hosts must divide {sizes}.")
    if config.devices % host_count:
        raise InputError(f"The {host_count} hosts must divide devices={config.devices}.")
    counts = range(host_count, available_count + 1, host_count)
    return config.devices or max(count for count in counts if common_divisor % count == 0)


def get_local_envs(config: Config) -> range:
    """Returns the indices of the environments that this host steps and stores."""
    count = config.env.num_envs // jax.process_count()
    return range(count * jax.process_index(), count * (jax.process_index() + 1))


def get_local_shard(array: jax.Array, axis: int = 0) -> np.ndarray:
    """Returns this host's part of an array that is sharded along `axis`."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[axis].start)
    return np.concatenate(jax.device_get([shard.data for shard in shards]), axis)


def get_state_specs(agent: Agent) -> Any:
    """Returns the partition specs of `AgentState`, as a tree prefix. No array has a device axis."""
    rows_and_scalar: Any = (ROWS_BY_ENV, REPLICATED)
    ring = RingBuffer(*rows_and_scalar)
    priorities = PriorityState(*rows_and_scalar) if agent.config.replay else None
    return AgentState(REPLICATED, ring, priorities, BY_ENV, REPLICATED)  # type: ignore[arg-type]


class ShardedAgent:
    """An agent's methods, compiled for the global state. Those that return a state donate one.

    This is a stack of one run, whose arrays have no run axis. `StackedAgent` has several.

    Args:
        agent: The per-device functions.
        devices: The devices of all hosts, as `select_devices` returns them.
    """

    run_count = 1

    def __init__(self, agent: Agent, devices: Sequence[Any]) -> None:
        self.agent = agent
        self.mesh = Mesh(np.array(devices), (DEVICE_AXIS,))
        self.options = backend_options.resolve_backend_options(
            agent.config, devices[0], len(devices)
        )
        self._is_single_host = not self.mesh.is_multi_process

        specs = get_state_specs(agent)
        self.init = jax.jit(self.shard_map(agent.init, REPLICATED, specs))
        self.step_fns = [
            self._compile_method(
                functools.partial(Agent.step, group=group), (specs, BY_ENV), (specs, BY_ENV)
            )
            for group in range(2)
        ]
        self.act = self._compile_method(Agent.act, (specs,), (specs, BY_ENV))
        self.copy_target = self._compile_conditional_method(Agent.copy_target, specs)
        """Takes the state, and for each run whether its target network is due."""
        learn = functools.partial(Agent.learn, update_count=self.options.updates_per_call)
        self.learn = self._compile_conditional_method(learn, specs)
        """Takes the state, and for each run whether its updates are due."""
        self.sample_batch = jax.jit(self._map_method(Agent.sample_batch, (specs,), BY_ENV))
        self.replicate = jax.jit(
            lambda tree: tree, out_shardings=NamedSharding(self.mesh, REPLICATED)
        )

    def with_agent(self, agent: Agent) -> Self:
        """Returns these compiled methods for `agent`, which must trace to the same programs."""
        shared = copy.copy(self)
        shared.agent = agent
        return shared

    def get_run_state[T](self, state: T, index: int) -> T:
        """Returns the part of the pytree `state` that belongs to the run at `index`."""
        return state

    def set_run_state(self, state: AgentState | None, index: int, value: AgentState) -> AgentState:
        """Returns `state`, or a new one if it is None, with `value` for the run at `index`."""
        return value

    def step(
        self, state: AgentState, timestep: TimeStep, stop_requested: bool, group: int
    ) -> tuple[AgentState, jax.Array, TimeStep, bool]:
        """Runs `Agent.step` for a group, and exchanges timesteps and stop requests between hosts.

        Args:
            state: The training state, which is donated.
            timestep: The timestep of this host's environments in the group, run after run.
            stop_requested: Whether this host requests a stop.
            group: The group's index.

        Returns:
            The new state, the actions, the timestep of all hosts, and whether any host requests
            a stop. Frames are not exchanged, so with multiple hosts `frame` is None.
        """
        if self._is_single_host:
            state, actions = self._call_step_fn(state, timestep, group)
            return state, actions, timestep, stop_requested
        stop_flags = np.full(len(timestep.elapsed_steps), stop_requested)
        sharded_timestep, stop_flags = self.device_put((timestep, stop_flags), BY_ENV)
        # Dispatched before the step, so that the devices are busy while the hosts read the result.
        gathered = self.replicate((sharded_timestep._replace(frame=None), stop_flags))
        state, actions = self._call_step_fn(state, sharded_timestep, group)
        global_timestep, stop_flags = jax.device_get(gathered)
        return state, actions, global_timestep, bool(stop_flags.any())

    def shard_map(
        self, function: Callable[..., Any], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        """Maps a per-device function over the mesh, with the semantics of `jax.pmap`."""
        # With check_vma=True, grad would sum over devices, and pmean would be N times too large.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def device_put(self, tree: Any, spec: P) -> Any:
        """Transfers host arrays to the mesh. Each host passes its own part of a sharded array."""
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, spec), tree)

    def _call_step_fn(
        self, state: AgentState, timestep: TimeStep, group: int
    ) -> tuple[AgentState, jax.Array]:
        """Omits the arrays that acting does not read, since each adds to the cost of a call."""
        learner = state.learner
        acting_learner = learner._replace(target_params=None, opt_state=(), teacher_params=None)
        state, actions = self.step_fns[group](state._replace(learner=acting_learner), timestep)
        learner = state.learner._replace(
            target_params=learner.target_params,
            opt_state=learner.opt_state,
            teacher_params=learner.teacher_params,
        )
        return state._replace(learner=learner), actions

    def _map_method(self, method: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        return self.shard_map(functools.partial(method, self.agent), in_specs, out_specs)

    def _compile_method(self, method: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        return self._jit_with_donation(self._map_method(method, in_specs, out_specs))

    def _compile_conditional_method(self, method: Callable[..., AgentState], specs: Any) -> Any:
        """The loop calls it only if some run is due, so a single run needs no condition."""
        sharded_method = self._map_method(method, (specs,), specs)
        return self._jit_with_donation(lambda state, is_due=None: sharded_method(state))

    def _jit_with_donation(self, function: Callable[..., Any]) -> Any:
        return jax.jit(function, donate_argnums=0, compiler_options=self.options.compiler_options)
