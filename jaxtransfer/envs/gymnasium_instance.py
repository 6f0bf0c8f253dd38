"""One instance of a registered Gymnasium environment, with everything that it returns validated."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from jaxtransfer.config import ProtocolConfig, games
from jaxtransfer.envs.base import EnvSpec
from jaxtransfer.envs.observation_encoder import ObservationEncoder, convert_array
from jaxtransfer.errors import InputError

type _Env = gymnasium.Env[Any, Any]

_RENDER_MODE = "rgb_array"


class GymnasiumInstance:
    """Each method raises an `InputError` that names the game if the environment fails."""

    def __init__(self, game: str, protocol: ProtocolConfig, render: bool = False) -> None:
        self._game = game
        with self._convert_errors("gymnasium.make"):
            self.env = _make_env(game.removeprefix(games.GYMNASIUM_PREFIX), protocol, render)
            action_space = self.env.action_space
            if not isinstance(action_space, gymnasium.spaces.Discrete):
                raise InputError(
                    f"action_space={action_space} must be Discrete. "
                    "List the actions in an ActionWrapper."
                )
            self._first_action = int(action_space.start)
            self._encoder = ObservationEncoder(
                self.env.observation_space, protocol.transpose_images
            )
            layers = _list_layers(self.env)
            registered_limit = self.env.spec and self.env.spec.max_episode_steps
            self.spec = EnvSpec(
                self._encoder.frame_shape,
                self._encoder.frame_dtype,
                _get_action_names(layers, int(action_space.n)),
                protocol.max_episode_steps or registered_limit or games.ATARI_EPISODE_STEPS,
                has_unit_range=self._encoder.has_unit_range,
                is_stacked=any(isinstance(x, wrappers.FrameStackObservation) for x in layers),
                stack_padding=protocol.stack_padding,
            )

    def reset(self, seed: int | None = None) -> np.ndarray:
        """Starts an episode, and returns its first frame."""
        with self._convert_errors("reset"):
            result = self.env.reset(seed=seed)
            _check_result(result, "reset", ("observation", "info"))
            return self._encoder.encode_observation(result[0])

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        """Plays the action with this index. Returns the frame, reward, terminated and truncated."""
        with self._convert_errors("step"):
            result = self.env.step(self._first_action + action)
            _check_result(
                result, "step", ("observation", "reward", "terminated", "truncated", "info")
            )
            observation, reward, terminated, truncated, _ = result
            return (
                self._encoder.encode_observation(observation),
                float(convert_array(reward, (), np.float32, "reward")),
                bool(terminated),
                bool(truncated),
            )

    def render(self) -> np.ndarray | None:
        with self._convert_errors("render"):
            image: Any = self.env.render() if self.env.render_mode == _RENDER_MODE else None
            return None if image is None else np.asarray(image)

    def close(self) -> None:
        with self._convert_errors("close"):
            self.env.close()

    @contextlib.contextmanager
    def _convert_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._game}: {error}") from None
        except gymnasium.error.UnregisteredEnv as error:
            raise InputError(
                f"{self._game}: {error} Call gymnasium.register, or import the package that does."
            ) from None
        except Exception as error:
            raise InputError(
                f"{self._game}: {operation} raised {type(error).__name__}: {error}"
            ) from error


def _make_env(env_id: str, protocol: ProtocolConfig, render: bool) -> _Env:
    options: dict[str, Any] = {
        # -1 omits `TimeLimit`, which below a frame skip would not count agent steps.
        "max_episode_steps": -1 if protocol.max_episode_steps else None,
        "disable_env_checker": True,
    }
    env = gymnasium.make(env_id, **options)
    if render and _RENDER_MODE in env.metadata.get("render_modes", ()):
        # A factory may reject the keyword, or ignore it. The attribute covers both cases.
        with contextlib.suppress(TypeError):
            rendering_env = gymnasium.make(env_id, render_mode=_RENDER_MODE, **options)
            env.close()
            env = rendering_env
        env.unwrapped.render_mode = _RENDER_MODE
    return env


def _list_layers(env: _Env) -> list[_Env]:
    """Returns the wrappers of `env`, outermost first, and then the unwrapped environment."""
    return [env, *_list_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _get_action_names(layers: list[_Env], action_count: int) -> tuple[str, ...]:
    """Returns the outermost `get_action_meanings()`, unless a wrapper above it maps the actions."""
    for layer in layers:
        if hasattr(layer, "get_action_meanings"):
            names = tuple(map(str, layer.get_action_meanings()))
            if len(names) == len(set(names)) == action_count:
                return names
            break
        if isinstance(layer, gymnasium.ActionWrapper) and type(layer) is not wrappers.StickyAction:
            break
    return tuple(f"ACTION_{index}" for index in range(action_count))


def _check_result(result: object, method: str, fields: tuple[str, ...]) -> None:
    if not (isinstance(result, tuple | list) and len(result) == len(fields)):
        raise InputError(f"{method} must return ({', '.join(fields)}).")
