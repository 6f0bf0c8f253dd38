"""Builds an agent and its components from a config."""

import math

import optax

from jaxtransfer.agents import optimizers
from jaxtransfer.agents.actor import Actor
from jaxtransfer.agents.agent import Agent
from jaxtransfer.agents.kickstarting import Teacher
from jaxtransfer.agents.learner import Learner
from jaxtransfer.agents.network_fn import make_network_fn
from jaxtransfer.agents.objectives import Objective, make_objective
from jaxtransfer.agents.prng import DEVICE_AXIS
from jaxtransfer.agents.schedules import Schedules
from jaxtransfer.agents.user_loss import make_user_objective
from jaxtransfer.agents.user_optimizer import make_user_optimizer
from jaxtransfer.config import Config, games, user_code
from jaxtransfer.envs import EnvSpec
from jaxtransfer.networks import Network
from jaxtransfer.replay import Buffer, ReplayBuffer, RolloutBuffer


def make_agent(
    config: Config,
    spec: EnvSpec,
    network: Network,
    *,
    schedules: Schedules | None = None,
    optimizer: optax.GradientTransformation | None = None,
    objective: Objective | None = None,
    update_masks: optimizers.UpdateMasks | None = None,
    teacher: Teacher | None = None,
    bfloat16: bool = False,
) -> Agent:
    """Builds the agent that `config` specifies.

    Args:
        config: The run's config.
        spec: The frames and actions of the environment.
        network: The network to train.
        schedules: Replaces the configured schedules.
        optimizer: Replaces the configured optimizer, including its learning rate, gradient
            clipping and weight decay.
        objective: Replaces the configured objective. It receives `Transitions` if `config` has
            replay, and a `RolloutBatch` otherwise.
        update_masks: Restricts the updates of either optimizer.
        teacher: Adds a kickstarting loss to either objective.
        bfloat16: Whether forward passes use mixed precision.

    Returns:
        The agent, whose methods are not yet compiled.
    """
    if schedules is None:
        schedules = Schedules(config)
    network_fn = make_network_fn(network, bfloat16)
    if optimizer is None and user_code.is_reference(config.agent.optimizer):
        optimizer = make_user_optimizer(config.agent, schedules.get_learning_rate)
    if optimizer is None:
        optimizer = optimizers.make_optimizer(
            config.agent, schedules.get_learning_rate, update_masks
        )
    elif update_masks is not None:
        optimizer = optax.chain(
            optimizers.mask_gradients(update_masks),
            optimizer,
            optimizers.mask_updates(update_masks),
        )
    if objective is None:
        objective = make_objective(config)
        if user_code.is_reference(config.agent.loss):
            objective = make_user_objective(config.agent.loss, objective)
    actor = Actor(
        network_fn=network_fn,
        num_actions=network.num_actions,
        stochastic_policy=config.network.head.kind == "policy",
        epsilon_schedule=schedules.get_epsilon,
        max_repeat_steps=config.exploration.max_repeat_steps,
    )
    buffer = _make_buffer(config, spec, schedules)
    learner = Learner(network_fn, optimizer, objective, buffer, teacher)
    return Agent(config, spec, schedules, actor, learner)


def _make_buffer(config: Config, spec: EnvSpec, schedules: Schedules) -> Buffer:
    max_rows = _count_max_rows(config, spec)
    if config.replay:
        return ReplayBuffer(
            capacity_rows=min(math.ceil(config.replay.capacity / config.env.num_envs), max_rows),
            frame_stack=config.env.frame_stack,
            batch_size=schedules.batch_size,
            n_step=config.replay.n_step,
            discount=config.agent.discount,
            priority_exponent=config.replay.priority_exponent,
            importance_schedule=schedules.get_importance_exponent,
            axis_name=DEVICE_AXIS,
        )
    assert config.rollout
    return RolloutBuffer(
        frame_stack=config.env.frame_stack,
        length=config.rollout.length,
        minibatches=config.rollout.minibatches,
        discount=config.agent.discount,
        trace_decay=config.rollout.trace_decay,
        bootstrap=config.rollout.bootstrap,
        max_episode_steps=min(spec.max_episode_steps, max_rows),
        axis_name=DEVICE_AXIS,
    )


def _count_max_rows(config: Config, spec: EnvSpec) -> int:
    """Returns an upper bound on the rows that `config.steps` can fill, including reset rows."""
    has_long_episodes = games.is_atari(config.game) and spec.max_episode_steps >= 20
    rows_per_step = 1.05 if has_long_episodes else 2
    return math.ceil(config.steps * rows_per_step / config.env.num_envs)
