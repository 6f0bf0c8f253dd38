"""Evaluates one model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtransfer import envs
from jaxtransfer.config import Config, ProtocolConfig, games, presets, tables
from jaxtransfer.envs import video_encoders
from jaxtransfer.errors import InputError, check_range, make_unknown_name_error
from jaxtransfer.models.loading import Source, load_model
from jaxtransfer.models.model import Model
from jaxtransfer.networks import Torso
from jaxtransfer.storage import files
from jaxtransfer.training import evaluation


def evaluate(
    model: Source,
    changes: Mapping[str, Any] | None = None,
    *,
    game: str | None = None,
    episodes: int = 16,
    seed: int = 0,
    epsilon: float = 0.001,
    video: files.PathLike | None = None,
    torso: Torso | str | None = None,
) -> evaluation.EvaluationResult:
    """Runs complete episodes, by default of the game and protocol that the model was trained with.

    Args:
        model: A model, a model file, a run, `zoo:GAME` or `hf://ORG/REPO/FILE`.
        changes: Changes to the protocol, such as `{"env.difficulty": 1}`.
        game: Another game, which is played zero-shot in its default mode and difficulty. Actions
            are matched by name, and the greedy policy selects among those that both games have.
        episodes: The number of episodes.
        seed: Seeds the environments and the random actions.
        epsilon: The probability of a random action.
        video: A .gif or .mp4 path at which to record one episode. It does not change the scores.
        torso: The Flax module of a model that has a custom torso.

    Returns:
        The score of each episode, and their mean.
    """
    check_range("episodes", episodes, 1, 100_000)
    check_range("seed", seed, 0, 2**31 - 1)
    check_range("epsilon", epsilon, 0, 1)
    video_path = None if video is None else _validate_video_path(video)
    model = load_model(model, torso)
    game = model.game if game is None else games.resolve_game(game)
    protocol = _resolve_protocol(model, game, changes or {})
    spec = envs.get_env_spec(game, protocol)
    if game == model.game and game.startswith(games.GYMNASIUM_PREFIX):
        model = _match_actions_by_index(model, spec)
    _check_compatible(model, game, protocol, spec)
    return evaluation.evaluate_model(
        model,
        epsilon=epsilon,
        seed=seed,
        episodes=episodes,
        video=video_path,
        game=game,
        protocol=protocol,
    )


def _resolve_protocol(model: Model, game: str, changes: Mapping[str, Any]) -> ProtocolConfig:
    """Returns the model's protocol with `changes`, validated like the settings of a run."""
    values = tables.flatten_table(model.card.protocol.to_dict(), "env.")
    if not isinstance(changes, Mapping):
        raise InputError(f'changes={changes!r} must be a mapping, such as {{"env.mode": 1}}.')
    changes = tables.flatten_table(changes)
    for key in changes:
        if key not in values:
            raise make_unknown_name_error("key of the protocol", key, values)
    if game != model.game:
        values |= {"env.mode": None, "env.difficulty": None}
        values |= {"env.screen": "whole", "env.transpose_images": True}
    overrides = values | changes | {"game": game}
    return Config.from_overrides(presets.load_preset("dqn"), overrides).env.protocol


def _match_actions_by_index(model: Model, spec: envs.EnvSpec) -> Model:
    """Returns `model` with the action names of `spec`, which depend on the current wrappers."""
    if len(model.action_names) != len(spec.action_names):
        raise InputError(
            f"{model.name} has {len(model.action_names)} actions, but {model.game} has "
            f"{len(spec.action_names)}. Register it with the wrappers that the model trained with."
        )
    return model.with_card(action_names=spec.action_names)


def _check_compatible(
    model: Model, game: str, protocol: ProtocolConfig, spec: envs.EnvSpec
) -> None:
    shape = (protocol.frame_stack, *spec.frame_shape)
    if (shape, spec.frame_dtype) != (model.card.state_spec.shape, model.card.frame_dtype):
        raise InputError(
            f"{model.name} takes {model.card.state_description}, but game={game} with "
            f"env.frame_stack={protocol.frame_stack} has {spec.frame_dtype} states of shape "
            f"{list(shape)}."
        )
    if not set(spec.action_names) & set(model.action_names):
        raise InputError(
            f"{model.name} has none of the actions of game={game}: {', '.join(spec.action_names)}."
        )


def _validate_video_path(video: files.PathLike) -> Path:
    """Returns `video` as a path. Rejects an unwritable one before any episode is run."""
    path = files.as_path(video)
    suffix = path.suffix.lower()
    if suffix not in video_encoders.SUFFIXES or not files.is_local(path):
        raise InputError(f"video={video} must be a local path that ends in .gif or .mp4.")
    files.check_output_file("video", path)
    video_encoders.check_installed(suffix)
    return path
