"""A plain DQN loop in PyTorch on EnvPool, for speed.py. It uses a GPU if one is available.

Single frames are copied to the device, which holds the replay buffer. The emulators step
asynchronously during the updates.
"""

import copy
import itertools
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.peers import timing, torch_parts


class Batch(NamedTuple):
    s_tm1: torch.Tensor
    a_tm1: torch.Tensor
    r_t: torch.Tensor
    terminated_t: torch.Tensor
    s_t: torch.Tensor
    valid: torch.Tensor
    """False where `s_t` is an episode's first frame, so that the pair is not a transition."""


class ReplayBuffer:
    """A `[row, environment]` ring buffer of frames, each with its reward and the next action."""

    def __init__(self, row_count: int, num_envs: int, stack_size: int) -> None:
        shape = (row_count, num_envs)
        self.frame = torch.zeros(*shape, *torch_parts.FRAME_SHAPE, dtype=torch.uint8)
        self.action = torch.zeros(shape, dtype=torch.long)
        self.elapsed_steps = torch.zeros(shape, dtype=torch.long)
        self.reward = torch.zeros(shape)
        self.terminated = torch.zeros(shape)
        self.stack_offsets = torch.arange(stack_size - 1, -1, -1)
        self.row_count = row_count
        self.num_envs = num_envs
        self.rows_written = 0

    def add(self, **arrays: object) -> None:
        for name, values in arrays.items():
            getattr(self, name)[self.rows_written % self.row_count] = torch.as_tensor(values)
        self.rows_written += 1

    def get_states(self, row: torch.Tensor, env: torch.Tensor) -> torch.Tensor:
        """Returns frame stacks in [0, 1], padded with the episode's first frame."""
        offsets = torch.minimum(self.stack_offsets, self.elapsed_steps[row, env, None])
        stacks = self.frame[(row[:, None] - offsets) % self.row_count, env[:, None]]
        return stacks.to(torch.float32, memory_format=torch.channels_last).div_(255)

    def sample(self, batch_size: int) -> Batch:
        oldest_row = max(0, self.rows_written - self.row_count + len(self.stack_offsets))
        row = torch.randint(oldest_row, self.rows_written - 1, (batch_size,)) % self.row_count
        env = torch.randint(self.num_envs, (batch_size,))
        next_row = (row + 1) % self.row_count
        return Batch(
            s_tm1=self.get_states(row, env),
            a_tm1=self.action[row, env],
            r_t=self.reward[next_row, env],
            terminated_t=self.terminated[next_row, env],
            s_t=self.get_states(next_row, env),
            valid=self.elapsed_steps[next_row, env] > 0,
        )


def main(config: torch_parts.ConfigDict) -> None:
    torch_parts.configure_torch()
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    agent_config = config["agent"]
    replay_config = config["replay"]
    batch_size = agent_config["batch_size"]
    num_envs = config["env"]["num_envs"]
    pool = torch_parts.make_envpool(config, stack_size=1)
    num_actions = int(pool.action_space.n)
    online_network = torch_parts.QNetwork(config, num_actions, channels_last=True)
    target_network = copy.deepcopy(online_network)
    optimizer_class, optimizer_kwargs = torch_parts.select_optimizer(config)
    optimizer = optimizer_class(
        online_network.parameters(), agent_config["learning_rate"], fused=True, **optimizer_kwargs
    )
    replay = ReplayBuffer(
        replay_config["capacity"] // num_envs, num_envs, config["env"]["frame_stack"]
    )
    step_count = 0
    update_count = 0
    target_update_count = 0

    def update() -> None:
        batch = replay.sample(batch_size)
        with torch.no_grad():
            discount_t = agent_config["discount"] * (1 - batch.terminated_t)
            td_target = batch.r_t.clamp(-1, 1) + discount_t * target_network(batch.s_t).amax(1)
        qa_tm1 = online_network(batch.s_tm1).gather(1, batch.a_tm1[:, None])[:, 0]
        optimizer.zero_grad()
        losses = functional.mse_loss(qa_tm1, td_target, reduction="none")
        (losses * batch.valid).mean().backward()
        optimizer.step()

    def count_updates() -> int:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return update_count

    parameter_count = sum(parameter.numel() for parameter in online_network.parameters())
    timer = timing.ThroughputTimer(parameter_count, count_updates)
    env_indices = torch.arange(num_envs)
    pool.async_reset()
    for row in itertools.cycle(range(replay.row_count)):
        frame, reward, terminated, _, info = pool.recv()
        elapsed = info["elapsed_step"]
        replay.add(frame=frame[:, 0], reward=reward, terminated=terminated, elapsed_steps=elapsed)
        step_count += int((elapsed > 0).sum())
        with torch.no_grad():
            states = replay.get_states(torch.full_like(env_indices, row), env_indices)
            greedy_action = online_network(states).argmax(1)
        is_random = torch.rand(num_envs) < config["exploration"]["epsilon_end"]
        random_action = torch.randint(num_actions, (num_envs,))
        replay.action[row] = torch.where(is_random, random_action, greedy_action)
        pool.send(replay.action[row].cpu().numpy())

        sample_budget = (step_count - replay_config["warmup_steps"]) * replay_config["ratio"]
        while (update_count + 1) * batch_size <= sample_budget:
            update()
            update_count += 1
        if step_count // agent_config["target_period_steps"] > target_update_count:
            target_network.load_state_dict(online_network.state_dict())
            target_update_count += 1
        timer.record_step(step_count)


if __name__ == "__main__":
    main(timing.read_job()["config"])
