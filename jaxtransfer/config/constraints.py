"""The constraints between the sections of a run's config. Each section checks those within it."""

from typing import TYPE_CHECKING

from jaxtransfer.config import games
from jaxtransfer.config.base import check_condition
from jaxtransfer.config.env import ATARI_KEYS, EnvConfig
from jaxtransfer.config.network import HeadConfig

if TYPE_CHECKING:
    from jaxtransfer.config.run import (
        AgentConfig,
        Config,
        ExplorationConfig,
        ReplayConfig,
        RolloutConfig,
    )


def check_sections(config: "Config") -> None:
    """Raises a `ValueError` if two sections of `config` are incompatible."""
    if not games.is_atari(config.game):
        for key in ATARI_KEYS:
            value = getattr(config.env, key)
            check_condition(
                value == EnvConfig.model_fields[key].default,
                f"env.{key}={value} applies only to Atari, but game={config.game}",
            )
    check_condition(
        (config.replay is None) != (config.rollout is None),
        "A run learns from either replay or rollout: set the keys of exactly one",
    )
    _check_loss(config.agent, config.network.head)
    if config.replay:
        _check_replay(config, config.replay)
    if config.rollout:
        _check_rollout(config, config.rollout)
    if config.agent.munchausen:
        _check_munchausen(config.agent, config.network.head)
    if config.network.head.kind == "policy":
        _check_policy_exploration(config.exploration)


def _check_loss(agent: "AgentConfig", head: HeadConfig) -> None:
    check_condition(
        agent.loss != "huber" or head.kind == "scalar",
        f"agent.loss={agent.loss} requires a scalar head, but network.head.kind={head.kind}",
    )
    check_condition(
        head.kind == "policy" or not agent.entropy_weight,
        f"agent.entropy_weight={agent.entropy_weight} requires network.head.kind=policy",
    )


def _check_replay(config: "Config", replay: "ReplayConfig") -> None:
    check_condition(
        config.network.head.kind != "policy",
        "network.head.kind=policy requires rollout, because replay is off-policy",
    )
    check_condition(config.agent.batch_size, "replay requires agent.batch_size")
    check_condition(config.agent.target_period_steps, "replay requires agent.target_period_steps")
    num_envs = config.env.num_envs
    check_condition(
        replay.capacity >= 2 * num_envs,
        f"replay.capacity={replay.capacity} must be at least twice env.num_envs={num_envs}",
    )


def _check_rollout(config: "Config", rollout: "RolloutConfig") -> None:
    head = config.network.head
    for key in ("batch_size", "target_period_steps", "double_q", "munchausen"):
        value = getattr(config.agent, key)
        setting = key if key == "munchausen" else f"{key}={value}"
        check_condition(not value, f"agent.{setting} requires replay, not rollout")
    check_condition(
        head.kind in ("scalar", "policy"),
        f"network.head.kind={head.kind} requires replay, not rollout",
    )
    check_condition(
        head.kind == "scalar" or head.baseline or not rollout.bootstrap,
        "rollout.bootstrap=true requires a value estimate: set network.head.baseline=true",
    )


def _check_munchausen(agent: "AgentConfig", head: HeadConfig) -> None:
    check_condition(
        not agent.double_q, "agent.munchausen selects no next action: set agent.double_q=false"
    )
    check_condition(
        not head.has_support, f"agent.munchausen does not support network.head.kind={head.kind}"
    )


def _check_policy_exploration(exploration: "ExplorationConfig") -> None:
    check_condition(
        exploration.epsilon_start == exploration.epsilon_end == 0,
        f"exploration.epsilon_start={exploration.epsilon_start} and "
        f"exploration.epsilon_end={exploration.epsilon_end} must be 0 for "
        "network.head.kind=policy, which samples its actions",
    )
