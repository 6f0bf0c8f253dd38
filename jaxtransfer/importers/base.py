"""The result type, errors and constants that all checkpoint readers use."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jaxtransfer.config.network import StandardizeConfig
from jaxtransfer.errors import format_install_hint
from jaxtransfer.storage.damage import TRUNCATED

MAX_BYTES = 1_000_000_000
"""The size limit of a file and of a decompressed zip. An Atari checkpoint is under 200 MB."""

type LayerParams = Mapping[str, np.ndarray]
"""One layer's `kernel`, with units on the last axis, its `bias`, and any `*_sigma` noise scales."""

SCALAR_HEAD = {"network.head.kind": "scalar", "network.head.atoms": 1}

ATARI_WRAPPER_CONFIG = {
    "env.sticky_actions": 0.0,
    "env.noop_max": 30,
    "env.fire_on_reset": True,
    "env.life_reset": True,
    "env.stack_per_life": True,
}
"""A `NoFrameskip-v4` game in the Atari wrappers of Stable-Baselines3, which CleanRL also uses."""

UNKNOWN_FORMAT = (
    "unknown format. Pass a Stable-Baselines3 .zip, a .cleanrl_model, or a Dopamine ckpt.N or "
    "tf_ckpt-N"
)


class CheckpointError(Exception):
    """A file cannot be imported. The message is a clause that follows "Cannot import PATH: "."""


@dataclasses.dataclass(frozen=True)
class ExternalCheckpoint:
    """A network saved by another library, with its arrays converted to Flax's layout.

    Attributes:
        library: The name of the library that wrote the file.
        layers: Convolutions and then dense layers, with an activation after each but the last.
        stored_config: The config values that the file determines, by dotted key.
        default_config: The library's default `env` values, which no file stores, by dotted key.
        padding: The padding of every convolution.
        init: The library's kernel initializer, as a value of `network.init`.
        value_layer: The output layer of a dueling network's value stream.
        embedding_layer: The quantile embedding layer of an implicit head.
        env_id: The environment id, if the file stores it.
        activations: By index in `layers`, the activation functions. The default is ReLU.
        input_statistics: The standardization of the observations, if there is one.
        may_be_normalized: Whether the file indicates `VecNormalize`, whose statistics it lacks. For
            a policy, that is certain.
    """

    library: str
    layers: Sequence[LayerParams]
    stored_config: Mapping[str, Any]
    default_config: Mapping[str, Any]
    padding: str = "valid"
    init: str = "uniform"
    value_layer: LayerParams | None = None
    embedding_layer: LayerParams | None = None
    env_id: str | None = None
    activations: Mapping[int, str] = dataclasses.field(default_factory=dict)
    input_statistics: StandardizeConfig | None = None
    may_be_normalized: bool = False

    def __post_init__(self) -> None:
        ranks = [layer["kernel"].ndim for layer in self.layers]
        if not set(ranks) <= {2, 4} or ranks != sorted(ranks, reverse=True) or ranks[-1:] != [2]:
            raise CheckpointError(
                "the layers must be 2D convolutions followed by dense layers, but the kernels "
                f"have ranks {ranks}"
            )
        for index, layer in enumerate(self.layers):
            _check_layer(index, layer)


def _check_layer(index: int, layer: LayerParams) -> None:
    bias_shape = np.shape(layer.get("bias"))
    expected_shape = layer["kernel"].shape[-1:]
    if bias_shape != expected_shape:
        raise CheckpointError(
            f"layer {index} has bias shape {bias_shape}, expected {expected_shape}"
        )
    for name, array in layer.items():
        if not array.size or array.dtype.kind != "f":
            raise CheckpointError(
                f"{name} of layer {index} must be a non-empty floating-point array, but has "
                f"shape={array.shape} and dtype={array.dtype}"
            )


def check_size(byte_count: int) -> None:
    """Raises `CheckpointError` if `byte_count` exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise CheckpointError(
            f"its {byte_count:,} bytes exceed the size limit of {MAX_BYTES / 1e9:g} GB, which is "
            "far above the size of any supported network"
        )


def make_version_error(version: str, package: str) -> CheckpointError:
    """Returns the error for a format `version` that needs a later release of `package`."""
    return CheckpointError(f"it has a newer format ({version}). Upgrade {package} to read it")


@contextlib.contextmanager
def convert_parse_errors() -> Iterator[None]:
    """Converts any exception to `CheckpointError`: parsers raise many types on corrupt input."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(TRUNCATED) from error


def import_optional_module(name: str) -> ModuleType:
    """Imports a module of the extra `import`, or raises `CheckpointError` with an install hint."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise CheckpointError(
            f"reading it requires {name} ({error}), from the extra `import`. "
            f"{format_install_hint('import')}"
        ) from None
