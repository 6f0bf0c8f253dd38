"""Converts an `ExternalCheckpoint` to a `Model`, with defaults for what the file does not store."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtransfer import envs
from jaxtransfer.config import Config, NetworkConfig, ProtocolConfig, games, presets, tables
from jaxtransfer.errors import InputError, join_phrases, make_unknown_name_error
from jaxtransfer.importers.base import ExternalCheckpoint, LayerParams
from jaxtransfer.importers.head_inference import KIND_KEY, V_MAX_KEY, V_MIN_KEY, infer_head_config
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model
from jaxtransfer.pytrees import find_shape_mismatches, flatten_params, unflatten_params
from jaxtransfer.storage import damage

_OVERRIDABLE_KEYS = (
    "steps",
    KIND_KEY,
    V_MIN_KEY,
    V_MAX_KEY,
    *(f"env.{key}" for key in ProtocolConfig.model_fields),
)

_NATURE_STRIDE_BY_KERNEL_SIZE = {8: 4, 4: 2, 3: 1}  # No library stores its strides.


class ImportResult(NamedTuple):
    """An imported model and its provenance."""

    model: Model
    library: str
    """The name of the library that wrote the checkpoint."""
    assumed_config: dict[str, Any]
    """The library's defaults for the keys that neither the file nor the user set."""


def convert_checkpoint(
    checkpoint: ExternalCheckpoint, game: str, overrides: Mapping[str, Any], name: str
) -> ImportResult:
    """Builds a model that computes the same outputs as the checkpoint's network.

    Args:
        checkpoint: The result of `read_checkpoint`.
        game: The game on which the network was trained.
        overrides: Config values that the file does not store, by dotted key.
        name: The name of the model, also used in error messages.

    Returns:
        The model, its library, and the config values that were assumed.

    Raises:
        InputError: If `game` or `overrides` contradicts the checkpoint, or a weight is not finite.
    """
    game = games.resolve_game(game)
    _check_game(checkpoint, game, name)
    explicit_config = _merge_overrides(checkpoint, game, overrides, name)
    defaults = _get_default_config(checkpoint, game, explicit_config["env.frame_stack"])
    assumed_config = {key: value for key, value in defaults.items() if key not in explicit_config}
    run_overrides = {
        key: value
        for key, value in (assumed_config | explicit_config).items()
        if not key.startswith("network")
    }
    config = Config.from_overrides(presets.load_preset("dqn"), run_overrides | {"game": game})
    metadata = ModelMetadata.from_config(config)

    output_count = len(checkpoint.layers[-1]["bias"])
    head_config, assumed_head = infer_head_config(output_count, metadata, explicit_config, name)
    if checkpoint.may_be_normalized and head_config[KIND_KEY] == "policy":
        raise InputError(
            f"{name} was trained under VecNormalize, and does not store the statistics of that "
            "normalization. Pass the file that VecNormalize.save wrote as --vec-normalize."
        )
    if checkpoint.may_be_normalized:
        assumed_config["vec_normalize"] = None
    network_config, flat_params = _convert_network(checkpoint, head_config, name)
    steps = config.steps if "steps" in explicit_config else 0
    metadata = metadata.model_copy(update={"network": network_config, "steps": steps})
    model = Model(metadata, unflatten_params(flat_params), name)
    # A model with neither steps nor parents counts as randomly initialized, so it lists itself.
    model = model.with_card(parents=(model.hash,))

    mismatches = find_shape_mismatches(flatten_params(model.network.param_shapes), flat_params)
    if mismatches:
        raise InputError(
            f"The parameter shapes of {name} do not match {game}'s {metadata.state_description}. "
            f"{join_phrases(mismatches)}."
        )
    damage.check_finite(name, flat_params)
    return ImportResult(model, checkpoint.library, assumed_config | assumed_head)


def _check_game(checkpoint: ExternalCheckpoint, game: str, name: str) -> None:
    """Raises `InputError` if the checkpoint's `env_id` identifies a game other than `game`."""
    try:
        stored_game = games.resolve_game(checkpoint.env_id or game)
    except InputError:
        return  # A custom environment id cannot be compared.
    if stored_game != game and not game.startswith(games.GYMNASIUM_PREFIX):
        raise InputError(f"{name} was trained on {stored_game}, not {game}. Change --game.")


def _get_default_config(
    checkpoint: ExternalCheckpoint, game: str, frame_stack: int
) -> dict[str, Any]:
    """Returns those of the library's `env` defaults that have an effect on `game`."""
    defaults = {"env.frame_skip": 4, **checkpoint.default_config}
    if games.is_atari(game):
        return defaults
    return {
        key: defaults[key] for key in defaults if key == "env.stack_padding" and frame_stack > 1
    }


def _merge_overrides(
    checkpoint: ExternalCheckpoint, game: str, overrides: Mapping[str, Any], name: str
) -> dict[str, Any]:
    """Returns the stored config merged with `overrides`, which must not contradict it."""
    stored_config = dict(checkpoint.stored_config)
    if not stored_config.get("steps"):
        stored_config.pop("steps", None)
    first_kernel = checkpoint.layers[0]["kernel"]
    frame_stack = _infer_frame_stack(first_kernel, game, name)
    if stored_config.setdefault("env.frame_stack", frame_stack) != frame_stack:
        raise InputError(
            f"{name} takes {frame_stack} times the inputs of {game}, but stacks of its Dict "
            "observations are not supported. Check --game."
        )
    for key, value in overrides.items():
        if key not in _OVERRIDABLE_KEYS:
            raise make_unknown_name_error("import key", key, _OVERRIDABLE_KEYS)
        if stored_config.get(key, value) != value:
            raise InputError(
                f"Config mismatch in {name}: {key}={stored_config[key]} (stored), "
                f"{key}={value} (requested). Remove the override."
            )
    return stored_config | dict(overrides)


def _infer_frame_stack(first_kernel: np.ndarray, game: str, name: str) -> int:
    """Returns the number of frames of `game` that the first layer takes as input."""
    spec = envs.get_env_spec(game, ProtocolConfig(screen="any"))
    is_convolution = first_kernel.ndim == 4
    input_size = first_kernel.shape[-2]
    inputs_per_frame = math.prod(spec.frame_shape[2:] if is_convolution else spec.frame_shape)
    frame_stack, remainder = divmod(input_size, inputs_per_frame)
    if is_convolution:
        is_supported = spec.has_images and spec.frame_dtype == "uint8"
    else:
        # The libraries flatten images, and stacks of matrices, in another order.
        has_equal_order = frame_stack == 1 or len(spec.frame_shape) == 1
        is_supported = has_equal_order and spec.frame_dtype == "float32" and not spec.has_images
    if remainder or not is_supported:
        expected_input = "images" if is_convolution else f"{input_size:,} inputs"
        raise InputError(
            f"{name} expects {expected_input}, but {game} has {spec.frame_dtype} frames of shape "
            f"{list(spec.frame_shape)}. Check --game."
        )
    return frame_stack


def _convert_network(
    checkpoint: ExternalCheckpoint, head_config: Mapping[str, Any], name: str
) -> tuple[NetworkConfig, dict[str, np.ndarray]]:
    """Returns the network config, and the float32 parameters by path."""
    *torso_layers, output_layer = checkpoint.layers
    layers: dict[str, LayerParams] = {"head/output": output_layer}
    hidden_units = 0
    # The hidden layer of a head has a ReLU, so any other stays in the column.
    ends_with_relu = checkpoint.activations.get(len(torso_layers) - 1, "relu") == "relu"
    if torso_layers and torso_layers[-1]["kernel"].ndim == 2 and ends_with_relu:
        hidden_layer = torso_layers.pop()
        hidden_units = len(hidden_layer["bias"])
        layers["head/hidden"] = hidden_layer
        if checkpoint.value_layer:
            # Dopamine's dueling streams share a hidden layer. `Head` has one per stream.
            layers["head/value_hidden"] = hidden_layer
            layers["head/value_output"] = checkpoint.value_layer
    if checkpoint.embedding_layer:
        layers["head/embedding"] = checkpoint.embedding_layer
    column = [checkpoint.input_statistics.to_dict()] if checkpoint.input_statistics else []
    first_index = len(column)
    column += _infer_column_config(torso_layers, checkpoint, name)
    for index, layer in enumerate(torso_layers, first_index):
        layers[f"column_0/{column[index]['kind']}_{index}"] = layer

    head = {
        "hidden": hidden_units,
        "dueling": checkpoint.value_layer is not None,
        "noise": 0.5 if "kernel_sigma" in output_layer else 0.0,
    }
    config = {"network": {"columns": [column], "head": head, "init": checkpoint.init}}
    network_config = NetworkConfig.parse(tables.apply_overrides(config, head_config)["network"])
    with np.errstate(over="ignore"):  # Overflow gives infinities, which the caller rejects.
        flat_params = {path: np.array(x, np.float32) for path, x in flatten_params(layers).items()}
    return network_config, flat_params


def _infer_column_config(
    layers: Sequence[LayerParams], checkpoint: ExternalCheckpoint, name: str
) -> list[dict[str, Any]]:
    """Returns the config of each of `layers`, assuming the strides of the Nature network."""
    kernels = [layer["kernel"] for layer in layers]
    kernel_sizes = [len(kernel) for kernel in kernels if kernel.ndim == 4]
    nature_sizes = list(_NATURE_STRIDE_BY_KERNEL_SIZE)
    if kernel_sizes not in ([], nature_sizes):
        raise InputError(
            f"{name} has kernel sizes {kernel_sizes} and does not store their strides. "
            f"Only the Nature network's convolutions, of sizes {nature_sizes}, can be imported."
        )
    column = []
    padding = checkpoint.padding
    for index, kernel in enumerate(kernels):
        activation = checkpoint.activations.get(index, "relu")
        layer_config = {"kind": "dense", "units": kernel.shape[-1], "activation": activation}
        if kernel.ndim == 4:
            size = len(kernel)
            stride = _NATURE_STRIDE_BY_KERNEL_SIZE[size]
            layer_config |= {"kind": "conv", "kernel": size, "stride": stride, "padding": padding}
        column.append(layer_config)
    return column
