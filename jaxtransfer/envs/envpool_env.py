"""EnvPool's Atari games and small tasks."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtransfer.config import ProtocolConfig, games
from jaxtransfer.envs.base import EnvSpec, TimeStep, VectorEnv, make_first_timestep
from jaxtransfer.errors import InputError

_CATCH_EPISODE_STEPS = 9

# The frame shape and the default time limit of each task.
_SMALL_TASK_SPECS = {
    "Acrobot": ((6,), 500),
    "CartPole": ((4,), 500),
    "Catch": ((10, 5), 10),
    "MountainCar": ((2,), 200),
}


def get_envpool_spec(game: str, protocol: ProtocolConfig) -> EnvSpec:
    """Returns the spec of `game` without importing EnvPool, which takes seconds."""
    if games.is_atari(game):
        action_names = games.get_atari_actions(game, protocol.full_action_set)
        max_episode_steps = protocol.max_episode_steps or games.ATARI_EPISODE_STEPS
        return EnvSpec(
            (84, 84),
            "uint8",
            action_names,
            max_episode_steps,
            stack_padding=protocol.stack_padding,
            stack_per_life=protocol.stack_per_life,
        )
    frame_shape, default_max_steps = _SMALL_TASK_SPECS[game]
    max_episode_steps = protocol.max_episode_steps or default_max_steps
    if game == "Catch" and max_episode_steps < _CATCH_EPISODE_STEPS:
        raise InputError(
            f"env.max_episode_steps={max_episode_steps} must be at least {_CATCH_EPISODE_STEPS} "
            "for Catch, whose episodes cannot be truncated."
        )
    action_names = games.SMALL_TASKS[game][1]
    return EnvSpec(
        frame_shape,
        "float32",
        action_names,
        max_episode_steps,
        stack_padding=protocol.stack_padding,
    )


@functools.cache
def get_installed_screen() -> str:
    """Returns "whole" or "cropped": how the installed EnvPool shows a game with a tall screen."""
    with EnvPoolVectorEnv("AirRaid", ProtocolConfig(), seeds=[0], threads=1) as env:
        env.reset()
        row_count = np.shape(env.render())[0]
    return "whole" if row_count == games.TALL_SCREEN_ROWS["AirRaid"] else "cropped"


def check_screen(game: str, protocol: ProtocolConfig) -> None:
    """Raises an `InputError` if the installed EnvPool cannot show `game` as `env.screen` says."""
    if game not in games.TALL_SCREEN_ROWS or protocol.screen in ("any", get_installed_screen()):
        return
    row_count = games.TALL_SCREEN_ROWS[game]
    if protocol.screen == "whole":
        raise InputError(
            f"env.screen=whole: the installed EnvPool crops the {row_count} rows of {game} to "
            f"{games.STANDARD_SCREEN_ROWS}. Install envpool>=1.4, or set env.screen=cropped."
        )
    raise InputError(
        f"env.screen=cropped: the installed EnvPool shows all {row_count} rows of {game}. "
        "Install envpool==1.2.7, or set env.screen=whole."
    )


def _make_atari_options(protocol: ProtocolConfig) -> dict[str, Any]:
    return {
        "stack_num": 1,  # Stacks are built on the device, so a frame is transferred once.
        "frame_skip": protocol.frame_skip,
        "repeat_action_probability": protocol.sticky_actions,
        "noop_max": max(1, protocol.noop_max),  # 1 disables no-ops; 0 crashes EnvPool.
        "use_fire_reset": protocol.fire_on_reset,
        "full_action_space": protocol.full_action_set,
        "mode": -1 if protocol.mode is None else protocol.mode,
        "difficulty": -1 if protocol.difficulty is None else protocol.difficulty,
    }


class EnvPoolVectorEnv(VectorEnv):
    """Environments on EnvPool's threads, in its synchronous and deterministic mode."""

    def __init__(
        self, game: str, protocol: ProtocolConfig, seeds: Sequence[int], threads: int
    ) -> None:
        import envpool

        self.spec = get_envpool_spec(game, protocol)
        self.num_envs = len(seeds)
        self.lives = np.zeros(self.num_envs, np.int32)
        self._can_render = game != "Catch"
        is_atari = games.is_atari(game)
        # EnvPool gives the small tasks' bounds in float64, and Gymnasium warns of that.
        warnings.filterwarnings("ignore", ".*precision lowered", module="gymnasium")
        try:
            self._pool = envpool.make_gymnasium(
                f"{game}-v5" if is_atari else games.SMALL_TASKS[game][0],
                num_envs=self.num_envs,
                num_threads=min(threads, self.num_envs),
                seed=list(seeds),
                max_episode_steps=self.spec.max_episode_steps,
                render_mode="rgb_array",  # Costs nothing until `render` is called.
                **(_make_atari_options(protocol) if is_atari else {}),
            )
        except RuntimeError as error:
            for key in ("mode", "difficulty"):
                if key in str(error):
                    value = getattr(protocol, key)
                    raise InputError(
                        f"env.{key}={value}: {game} has no such {key}. "
                        f"Choose from: {games.describe_variants(game, key)}."
                    ) from None
            raise

    def reset(self) -> TimeStep:
        frames, info = self._pool.reset()
        self.lives[:] = info.get("lives", 0)
        return make_first_timestep(frames.reshape(-1, *self.spec.frame_shape))

    def send(self, actions: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        action_count = len(self.spec.action_names)
        if actions.min() < 0 or actions.max() >= action_count:  # EnvPool would crash.
            raise IndexError(f"actions={actions} must be from 0 to {action_count - 1}.")
        self._pool.send(actions, env_ids)

    def recv(self) -> TimeStep:
        frames, reward, terminated, truncated, info = self._pool.recv()
        env_ids = info["env_id"]
        elapsed_steps = info["elapsed_step"]
        lives = info.get("lives", 0)
        life_lost = (lives < self.lives[env_ids]) & (elapsed_steps > 0)
        self.lives[env_ids] = lives
        return TimeStep(
            frame=frames.reshape(-1, *self.spec.frame_shape),
            reward=reward,
            elapsed_steps=elapsed_steps,
            last=terminated | truncated,
            # EnvPool sets only `truncated` if an episode terminates exactly at the time limit.
            terminated=terminated | (info.get("terminated", 0) > 0),
            life_lost=life_lost,
        )

    def render(self) -> np.ndarray | None:
        return np.asarray(self._pool.render(env_ids=[0]))[0] if self._can_render else None

    def close(self) -> None:
        del self._pool  # EnvPool joins its threads in its destructor.
