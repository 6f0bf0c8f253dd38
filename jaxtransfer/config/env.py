"""The config of the environments."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jaxtransfer.config import games
from jaxtransfer.config.base import BaseConfig, Count, PositiveCount
from jaxtransfer.errors import InputError


class ProtocolConfig(BaseConfig):
    """The settings that define the task. Scores are comparable only under the same protocol."""

    sticky_actions: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """Atari: probability that a frame repeats the previous action."""
    frame_skip: Annotated[PositiveCount, Field(le=60)] = 4
    """Atari: frames per agent step."""
    frame_stack: Annotated[PositiveCount, Field(le=32)] = 4
    """Observations per state."""
    noop_max: Annotated[Count, Field(le=1000)] = 0
    """Atari: maximum of the random number of no-op frames at the start of an episode."""
    fire_on_reset: bool = False
    """Atari: press FIRE at the start of an episode."""
    full_action_set: bool = False
    """Atari: use all legal actions instead of the game's minimal action set."""
    mode: Count | None = None
    """Atari: the game's mode; unset for its default."""
    difficulty: Count | None = None
    """Atari: the game's difficulty; unset for its default."""
    max_episode_steps: PositiveCount | None = None
    """Agent steps at which an episode is truncated; unset for the game's limit (Atari: 27,000)."""
    life_reset: bool = False
    """Atari: play NOOP after a lost life. With fire_on_reset, then play FIRE and the third action,
    as at the start of an episode. The wrappers of Stable-Baselines3 and CleanRL do this."""
    screen: Literal["whole", "cropped", "any"] = "whole"
    """Atari games of more than 210 rows: whole, cropped to 210 rows, or any for whichever the
    installed EnvPool provides. The game is refused if EnvPool provides the other."""
    transpose_images: bool = True
    """Gymnasium: move the channel and stack axes of an image behind its rows and columns."""
    stack_padding: Literal["first_frame", "zeros"] = "first_frame"
    """Not for training: what precedes the first frame in a new frame stack."""
    stack_per_life: bool = False
    """Atari, not for training: start a new frame stack after a lost life."""


class EnvConfig(ProtocolConfig):
    num_envs: Annotated[PositiveCount, Field(le=4096)] = 16
    """Number of parallel environments, over all devices."""
    threads: Annotated[Count, Field(le=4096)] = 0
    """Emulator threads; 0 for one per available core."""

    @property
    def protocol(self) -> ProtocolConfig:
        return ProtocolConfig(**self.model_dump(include=set(ProtocolConfig.model_fields)))

    def check_trainable(self) -> None:
        """Raises an `InputError` for a frame stack that the replay buffer cannot rebuild."""
        for key in ("stack_padding", "stack_per_life"):
            value = getattr(self, key)
            if value != ProtocolConfig.model_fields[key].default:
                raise InputError(f"env.{key}={value} applies only to evaluation. Unset it.")


_GENERAL_KEYS = ("frame_stack", "max_episode_steps", "transpose_images", "stack_padding")

ATARI_KEYS = tuple(key for key in ProtocolConfig.model_fields if key not in _GENERAL_KEYS)
"""The keys of `env` that apply only to Atari games."""


def get_legacy_protocol(game: str) -> dict[str, Any]:
    """Returns the values under which `game` ran in release 0.3, whose files lack these keys."""
    if game in games.TALL_SCREEN_ROWS:
        return {"screen": "any"}
    if game.startswith(games.GYMNASIUM_PREFIX):
        return {"transpose_images": False}
    return {}
