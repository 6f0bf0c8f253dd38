"""Writes Stable-Baselines3 checkpoints and their outputs for imports.py, without jaxtransfer."""

import json
import sys
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import torch
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


def compute_outputs(agent: DQN | QRDQN | PPO, states: torch.Tensor) -> torch.Tensor:
    """Returns the Q-values, or the policy's logits, `[batch, actions]`."""
    if isinstance(agent, DQN):
        return agent.q_net(states)
    if isinstance(agent, QRDQN):
        return agent.quantile_net(states).mean(dim=1)
    policy = agent.policy
    return policy.action_net(policy.mlp_extractor.forward_actor(policy.extract_features(states)))


def main(_library: str, game: str, directory: Path) -> None:
    gymnasium.register_envs(ale_py)
    env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=0), n_stack=4)
    common_kwargs = {"policy": "CnnPolicy", "env": env, "seed": 0, "device": "cpu"}
    off_policy_kwargs = common_kwargs | {"buffer_size": 100, "learning_starts": 8}
    agents = {
        "dqn.zip": DQN(**off_policy_kwargs),
        "dqn-deeper.zip": DQN(**off_policy_kwargs, policy_kwargs={"net_arch": [96]}),
        "qrdqn.zip": QRDQN(**off_policy_kwargs),
        "ppo.zip": PPO(**common_kwargs, n_steps=16, batch_size=16, n_epochs=1),
    }
    states = torch.as_tensor(np.load(directory / "states.npy"))
    outputs = {}
    for file_name, agent in agents.items():
        agent.learn(12)
        with torch.no_grad():
            # Emulates long training: biases become large, and online and target weights differ.
            for parameter in agent.policy.parameters():
                parameter += 0.03 * torch.randn_like(parameter)
            outputs[file_name] = compute_outputs(agent, states).tolist()
        agent.save(directory / file_name)
    (directory / "answers.json").write_text(json.dumps(outputs))


if __name__ == "__main__":
    main(*sys.argv[1:3], Path(sys.argv[3]))
