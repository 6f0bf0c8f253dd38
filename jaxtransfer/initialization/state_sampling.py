"""The states on which sources are measured, scored and refitted."""

import os

import numpy as np

from jaxtransfer import envs
from jaxtransfer.config import Config, ProtocolConfig
from jaxtransfer.errors import InputError
from jaxtransfer.models.loading import Source, load_model
from jaxtransfer.models.model import Model, ModelMetadata
from jaxtransfer.networks import Torso
from jaxtransfer.storage import files

type TargetStates = np.ndarray | Source
"""Recorded states or frames, a .npy file of them, or a model that acts in the target."""

_NUM_ENVS = 4  # Few, so that each trajectory reaches late states of its episode.
_EPSILON = 0.05


def _make_envs(game: str, protocol: ProtocolConfig, seed: int) -> envs.VectorEnv:
    return envs.make_envs(
        game, protocol, envs.make_env_seeds(_NUM_ENVS, seed, envs.SeedStream.SAMPLING)
    )


def _collect_states(
    game: str, protocol: ProtocolConfig, policy: envs.Policy, count: int, seed: int
) -> np.ndarray:
    with _make_envs(game, protocol, seed) as env:
        return envs.collect_states(env, policy, protocol.frame_stack, count)


def record_random_play(config: Config, count: int) -> tuple[np.ndarray, envs.TimeStep]:
    """Returns the trajectories `[time, envs, ...]` from which `sample_target_states` samples."""
    with _make_envs(config.game, config.env.protocol, config.seed) as env:
        policy = envs.make_random_policy(len(env.spec.action_names), config.seed)
        return envs.record_trajectory(env, policy, config.env.frame_stack, count)


def sample_on_policy_states(model: Model, count: int, seed: int) -> np.ndarray:
    """Returns states that the epsilon-greedy policy of `model` visits in its own game."""
    return _collect_states(
        model.game, model.card.protocol, model.make_policy(_EPSILON, seed), count, seed
    )


def sample_target_states(
    config: Config,
    count: int,
    target_states: TargetStates | None = None,
    torso: Torso | None = None,
) -> np.ndarray:
    """Returns up to `count` states: from `target_states`, `config.probe.target`, or random play."""
    metadata = ModelMetadata.from_config(config)
    if target_states is None:
        target_states = config.probe.target
    if isinstance(target_states, str | os.PathLike) and files.is_recording(target_states):
        target_states = _read_recording(target_states)
    if isinstance(target_states, np.ndarray):
        return _sample_recording(target_states, metadata, count)
    if target_states is None:
        policy = envs.make_random_policy(len(metadata.action_names), config.seed)
    else:
        actor = load_model(target_states, torso)
        if (actor.action_names, actor.card.state_spec) != (
            metadata.action_names,
            metadata.state_spec,
        ):
            raise InputError(
                f"{actor.name} must have the actions and states of {metadata.game} to sample its "
                "states."
            )
        policy = actor.make_policy(_EPSILON, config.seed)
    return _collect_states(metadata.game, metadata.protocol, policy, count, config.seed)


def subsample_evenly(states: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` of the states, evenly spaced."""
    return states[np.linspace(0, len(states) - 1, min(count, len(states))).astype(int)]


def _read_recording(path: files.PathLike) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(files.as_path(path), mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read frames from {path}, as numpy.save writes them: {error}")  # noqa: B904


def _sample_recording(recorded: np.ndarray, metadata: ModelMetadata, count: int) -> np.ndarray:
    """Subsamples recorded states, or stacks consecutive frames. RGB frames are resized first."""
    stack_size, *frame_shape = metadata.state_spec.shape
    is_rgb = (
        recorded.shape[3:] == (3,) and metadata.frame_dtype == "uint8" and len(frame_shape) == 2
    )
    has_valid_shape = is_rgb or recorded.shape[1:] in (
        metadata.state_spec.shape,
        metadata.frame_shape,
    )
    kinds = "fiu" if metadata.frame_dtype == "float32" else "u"
    has_valid_size = metadata.frame_dtype == "float32" or recorded.itemsize == 1
    has_valid_dtype = recorded.dtype.kind in kinds and has_valid_size
    if not (has_valid_shape and has_valid_dtype and len(recorded) > 1):
        raise InputError(
            f"A recording of {metadata.game} must have two or more {metadata.state_description}, "
            f"or consecutive frames, but has dtype={recorded.dtype}, shape={list(recorded.shape)}."
        )
    indices = subsample_evenly(np.arange(len(recorded)), count)
    if recorded.shape[1:] == metadata.state_spec.shape:
        states = np.array(recorded[indices], metadata.frame_dtype)
    else:
        stacks = np.maximum(indices[:, None] + np.arange(1 - stack_size, 1), 0)
        unique_indices, frame_indices = np.unique(stacks, return_inverse=True)
        frames = [
            _to_grayscale(recorded[i], frame_shape) if is_rgb else recorded[i]
            for i in unique_indices
        ]
        states = np.array(frames, metadata.frame_dtype)[frame_indices.reshape(stacks.shape)]
    if not np.isfinite(states).all():
        raise InputError("The recording must contain only finite values.")
    return states


def _to_grayscale(frame: np.ndarray, shape: list[int]) -> np.ndarray:
    from PIL import Image

    image = Image.fromarray(np.array(frame)).convert("L")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BOX))
