"""The training environments of a stack of runs."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxtransfer import envs
from jaxtransfer.agents import ShardedAgent
from jaxtransfer.agents.sharding import get_local_envs
from jaxtransfer.config import Config
from jaxtransfer.runtime.resources import count_usable_cores


class RunStart(NamedTuple):
    """A run, and the agent steps at which it starts or resumes."""

    config: Config
    at_steps: int = 0


def make_training_envs(
    starts: Sequence[RunStart], env_slice: slice = slice(None)
) -> envs.VectorEnv:
    """Returns `env_slice` of each run's environments on this host, run after run.

    An environment depends only on its own seed, so adjacent runs of one game share a pool.
    """
    pools = []
    for (game, env_config), group in itertools.groupby(
        starts, lambda start: (start.config.game, start.config.env)
    ):
        pool_starts = list(group)
        seeds = [seed for start in pool_starts for seed in _make_seeds(start, env_slice)]
        thread_count = env_config.threads
        if not thread_count:
            # Twice the pool's fraction of the cores, because games differ in their speed.
            core_fraction = min(2 * len(pool_starts) / len(starts), 1)
            thread_count = math.ceil(core_fraction * count_usable_cores())
        pools.append(envs.make_envs(game, env_config.protocol, seeds, thread_count))
    return pools[0] if len(pools) == 1 else envs.ConcatenatedEnv(pools)


@contextlib.contextmanager
def open_env_groups(
    sharded_agent: ShardedAgent, starts: Sequence[RunStart]
) -> Iterator[list[envs.VectorEnv]]:
    """Yields this host's environments, split into the groups that the backend options specify."""
    group_count = sharded_agent.options.groups
    env_slices = [slice(index, None, group_count) for index in range(group_count)]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(make_training_envs(starts, part)) for part in env_slices]


def _make_seeds(start: RunStart, env_slice: slice) -> list[int]:
    config = start.config
    seeds = envs.make_env_seeds(
        config.env.num_envs, config.seed, envs.SeedStream.TRAINING, start.at_steps
    )
    return [seeds[index] for index in get_local_envs(config)[env_slice]]
