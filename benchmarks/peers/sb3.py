"""Stable-Baselines3's DQN with jaxtransfer's settings, for speed.py. Its variants are:

default   one environment in Stable-Baselines3's Atari wrappers, with CnnPolicy
envpool   the config's number of environments, on EnvPool
tuned     `envpool`, with channels-last convolutions and fused Adam
"""

from fractions import Fraction
from typing import Any

import ale_py
import gymnasium
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from benchmarks.peers import timing, torch_parts


class EnvPoolVecEnv(VecEnv):
    """Adapts EnvPool to VecEnv, which resets within the step that ends an episode."""

    def __init__(self, config: torch_parts.ConfigDict) -> None:
        self.pool = torch_parts.make_envpool(config, config["env"]["frame_stack"])
        super().__init__(
            config["env"]["num_envs"], self.pool.observation_space, self.pool.action_space
        )

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        states, rewards, terminated, truncated, _ = self.pool.recv()
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in states]
        for index in np.flatnonzero(done):
            infos[index] = {
                "terminal_observation": states[index].copy(),
                "TimeLimit.truncated": truncated[index],
            }
            states[index] = self.pool.reset(np.int32([index]))[0][0]
        return states, rewards.clip(-1, 1), done, infos

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr  # Training calls none of them.


class QValueExtractor(BaseFeaturesExtractor):
    """Returns Q-values as its features, since Stable-Baselines3's DQN has no dueling head."""

    def __init__(self, space: gymnasium.Space, **network_kwargs: Any) -> None:
        super().__init__(space, network_kwargs["num_actions"])
        self.network = torch_parts.QNetwork(**network_kwargs)

    def forward(self, states: Tensor) -> Tensor:
        return self.network(states)


class IdentityHeadPolicy(DQNPolicy):
    """Uses the extractor's output as Q-values, without a further layer."""

    def make_q_net(self) -> nn.Module:
        network = super().make_q_net()
        network.q_net = nn.Identity()
        return network


class TimingCallback(BaseCallback):
    def _on_training_start(self) -> None:
        parameter_count = sum(parameter.numel() for parameter in self.model.q_net.parameters())
        self.timer = timing.ThroughputTimer(parameter_count, lambda: self.model._n_updates)

    def _on_rollout_start(self) -> None:
        self.timer.record_step(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


def main(variant: str, config: torch_parts.ConfigDict) -> None:
    agent = config["agent"]
    replay = config["replay"]
    if variant == "default":
        gymnasium.register_envs(ale_py)
        env = make_atari_env(f"{config['game']}NoFrameskip-v4", seed=0)
        env = VecFrameStack(env, config["env"]["frame_stack"])
        policy = "CnnPolicy"
        policy_kwargs = {}
    else:
        torch_parts.configure_torch()
        env = EnvPoolVecEnv(config)
        policy = IdentityHeadPolicy
        optimizer_class, optimizer_kwargs = torch_parts.select_optimizer(config)
        if variant == "tuned":
            optimizer_kwargs["fused"] = True
        policy_kwargs = {
            "features_extractor_class": QValueExtractor,
            "features_extractor_kwargs": {
                "config": config,
                "num_actions": int(env.action_space.n),
                "channels_last": variant == "tuned",
            },
            "optimizer_class": optimizer_class,
            "optimizer_kwargs": optimizer_kwargs,
        }
    replay_ratio = Fraction(replay["ratio"]).limit_denominator()
    updates_per_vector_step = replay_ratio * env.num_envs / agent["batch_size"]
    DQN(
        policy,
        env,
        policy_kwargs=policy_kwargs,
        learning_rate=agent["learning_rate"],
        gamma=agent["discount"],
        batch_size=agent["batch_size"],
        target_update_interval=agent["target_period_steps"],
        buffer_size=replay["capacity"],
        learning_starts=replay["warmup_steps"],
        n_steps=replay["n_step"],
        train_freq=updates_per_vector_step.denominator,
        gradient_steps=updates_per_vector_step.numerator,
        exploration_initial_eps=config["exploration"]["epsilon_start"],
        exploration_final_eps=config["exploration"]["epsilon_end"],
        seed=0,
    ).learn(10**9, TimingCallback())


if __name__ == "__main__":
    job = timing.read_job()
    main(job["variant"], job["config"])
