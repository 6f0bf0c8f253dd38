"""Builds the compiled agent of a run or of a stack of runs, and a run's initial state."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtransfer import envs
from jaxtransfer.agents import (
    Agent,
    AgentState,
    Schedules,
    ShardedAgent,
    StackedAgent,
    make_agent,
    select_devices,
)
from jaxtransfer.agents.backend_options import resolve_backend_options
from jaxtransfer.agents.kickstarting import Teacher, get_policy_temperature
from jaxtransfer.agents.optimizers import UpdateMasks
from jaxtransfer.agents.sharding import REPLICATED
from jaxtransfer.config import Config, games
from jaxtransfer.config.transfer import TuningConfig
from jaxtransfer.config.user_code import get_references
from jaxtransfer.models.model import Model
from jaxtransfer.networks import Network
from jaxtransfer.surgery.masks import broadcast_mask, get_frozen_mask

_MAX_CACHED_PROGRAMS = 256


class Hyperparameters(NamedTuple):
    """What the runs of a stack may differ in, besides their state and their environments."""

    learning_rate: float
    exploration_scale: float
    update_masks: UpdateMasks | None


class AgentBlueprint:
    """Everything from which a run's agent is built.

    Attributes:
        stack_key: Equal for runs whose programs differ at most in their `Hyperparameters`.
    """

    def __init__(self, config: Config, model: Model) -> None:
        config.env.check_trainable()
        self.config = config.resolve_durations(config.steps)
        self.devices = tuple(select_devices(config))
        self._model = model
        self._spec = envs.get_env_spec(config.game, config.env.protocol)
        self._teacher = _make_teacher(self.config.tuning, model)
        self._options = resolve_backend_options(config, self.devices[0], len(self.devices))
        self.stack_key: Hashable = (
            model.network,
            self._spec._replace(action_names=()),
            games.is_atari(config.game),
            (config.steps, config.env.num_envs, config.env.frame_stack),
            self.config.agent.model_copy(update={"learning_rate": None}),
            (self.config.exploration, self.config.replay, config.rollout),
            self._teacher,
            self.devices,
            repr(self._options),
        )

    def get_hyperparameters(self, needs_masks: bool) -> Hyperparameters:
        """Returns the run's values. With `needs_masks`, it has masks even if they do nothing."""
        tuning = self.config.tuning
        masks = _make_update_masks(tuning, self._model) if needs_masks else None
        return Hyperparameters(self.config.agent.learning_rate, tuning.explore, masks)

    def get_agent_fn(self) -> "functools.partial[Agent]":
        """Returns a function from `Hyperparameters` to the agent. It holds no weights."""
        return functools.partial(
            _make_agent,
            self.config,
            self._spec,
            self._model.network,
            self._teacher,
            self._options.bfloat16,
        )


def compile_agent(config: Config, model: Model) -> ShardedAgent:
    """Returns the agent that trains `model` under `config`. Its methods compile on first use."""
    return compile_stack([AgentBlueprint(config, model)])


def compile_stack(blueprints: Sequence[AgentBlueprint]) -> ShardedAgent:
    """Returns the agent that trains runs with an equal `stack_key` together.

    A hyperparameter is compiled as a constant unless the runs differ in it. An earlier stack with
    the same size and constants shares its compiled programs.
    """
    first = blueprints[0]
    needs_masks = any(blueprint.config.tuning.has_update_masks for blueprint in blueprints)
    hyperparameters = [blueprint.get_hyperparameters(needs_masks) for blueprint in blueprints]
    constants, varying = _split_leaves(hyperparameters)
    structure = jax.tree.structure(hyperparameters[0])
    agent_fn = first.get_agent_fn()
    agent = agent_fn(hyperparameters[0])
    constant_bytes = tuple((index, np.asarray(leaf).tobytes()) for index, leaf in constants.items())
    cached_agents = _get_cache_entry((first.stack_key, len(blueprints), constant_bytes))

    def make_traced_agent(traced: dict[int, jax.Array]) -> Agent:
        leaves = [leaf for _, leaf in sorted((constants | traced).items())]
        return agent_fn(jax.tree.unflatten(structure, leaves))

    if not cached_agents and len(blueprints) == 1:
        cached_agents.append(ShardedAgent(agent, first.devices))
    elif not cached_agents:
        cached_agents.append(
            StackedAgent(agent, first.devices, len(blueprints), make_traced_agent, varying)
        )
    compiled = cached_agents[0].with_agent(agent)
    if isinstance(compiled, StackedAgent):
        return compiled.with_hyperparameters(varying)
    return compiled


def init_state(sharded_agent: ShardedAgent, model: Model) -> AgentState:
    """Returns the state of a new run, with the parameters of `model` and of its teacher."""
    # The seed's own key has initialized the parameters, so training derives another.
    key = jax.random.fold_in(jax.random.PRNGKey(sharded_agent.agent.config.seed), 1)
    state: AgentState = sharded_agent.init(model.params, key)
    if model.teacher:
        teacher_params = sharded_agent.device_put(model.teacher.params, REPLICATED)
        state = state._replace(learner=state.learner._replace(teacher_params=teacher_params))
    return state


def check_user_code(sharded_agent: ShardedAgent, model: Model) -> None:
    """Traces an update with the user's loss or optimizer, if any, so that its errors come first."""
    if any(key.startswith("agent.") for key in get_references(sharded_agent.agent.config)):
        state = jax.eval_shape(lambda: init_state(sharded_agent, model))
        sharded_agent.learn.eval_shape(state)


@functools.lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def _get_cache_entry(program_key: Hashable) -> list[ShardedAgent]:
    """Returns the list that holds the agent compiled for `program_key`, once there is one."""
    return []


def _split_leaves(trees: Sequence[Any]) -> tuple[dict[int, Any], dict[int, np.ndarray]]:
    """Returns by leaf index the leaves that all `trees` agree on, and the others stacked."""
    constants = {}
    varying = {}
    for index, leaves in enumerate(zip(*map(jax.tree.leaves, trees), strict=True)):
        stacked = np.stack(np.broadcast_arrays(*leaves))
        if (stacked == stacked[0]).all():
            constants[index] = leaves[0]
        else:
            varying[index] = stacked
    return constants, varying


def _make_agent(
    config: Config,
    spec: envs.EnvSpec,
    network: Network,
    teacher: Teacher | None,
    bfloat16: bool,
    hyperparameters: Hyperparameters,
) -> Agent:
    learning_rate, exploration_scale, update_masks = hyperparameters
    return make_agent(
        config,
        spec,
        network,
        schedules=Schedules(config, learning_rate, exploration_scale),
        update_masks=update_masks,
        teacher=teacher,
        bfloat16=bfloat16,
    )


def _make_update_masks(tuning: TuningConfig, model: Model) -> UpdateMasks:
    frozen_mask = get_frozen_mask(model.wiring, model.transferred_masks, tuning)
    return UpdateMasks(
        transferred_mask=broadcast_mask(model.transferred_masks, model.params),
        frozen_mask=broadcast_mask(frozen_mask, model.params),
        transferred_scale=tuning.moved_rate,
        thaw_steps=int(tuning.thaw_steps),
    )


def _make_teacher(tuning: TuningConfig, model: Model) -> Teacher | None:
    if not model.teacher:
        return None
    teacher_indices = {name: index for index, name in enumerate(model.teacher.action_names)}
    return Teacher(
        tuning=tuning,
        network=model.teacher.network,
        action_indices=tuple(teacher_indices.get(name, -1) for name in model.action_names),
        student_temperature=get_policy_temperature(model.network, tuning),
    )
