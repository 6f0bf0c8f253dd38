"""Reads Stable-Baselines3 archives: DQN, the policy of PPO and A2C, and sb3-contrib's QR-DQN."""

import dataclasses
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtransfer.config.network import StandardizeConfig
from jaxtransfer.importers import base, pytorch, safe_pickle
from jaxtransfer.importers.base import CheckpointError, ExternalCheckpoint, LayerParams

_VERSION_MEMBER = "_stable_baselines3_version"
_MAX_MAJOR_VERSION = 2

_DQN_MODULES = ("q_net.features_extractor", "q_net.q_net")
_QR_DQN_MODULES = ("quantile_net.features_extractor", "quantile_net.quantile_net")
_POLICY_MODULES = (
    "features_extractor",
    "mlp_extractor.shared_net",
    "mlp_extractor.policy_net",
    "action_net",
)

_POLICY_CLASS_MODULES = (
    "stable_baselines3.common.policies",
    "stable_baselines3.dqn.policies",
    "sb3_contrib.qrdqn.policies",
)
_ACTIVATION_BY_CLASS_NAME = {
    "ReLU": "relu",
    "Tanh": "tanh",
    "ELU": "elu",
    "GELU": "gelu",
    "LeakyReLU": "leaky_relu",
    "Mish": "mish",
    "SELU": "selu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}
_ACTIVATION_PREFIX = "<class 'torch.nn.modules.activation."
_NATURE_LAYER_COUNT = 4  # NatureCNN uses ReLU regardless of `activation_fn`.

# `VecFrameStack` fills a new stack with zeros.
_DEFAULT_CONFIG = base.ATARI_WRAPPER_CONFIG | {"env.stack_padding": "zeros"}


def read_archive(archive: zipfile.ZipFile) -> ExternalCheckpoint:
    """Reads the online network or policy. The pickles in the member `data` are never loaded."""
    member_names = set(archive.namelist())
    if _VERSION_MEMBER in member_names:
        major_version = int(archive.read(_VERSION_MEMBER).split(b".")[0])
        if major_version > _MAX_MAJOR_VERSION:
            raise base.make_version_error(f"Stable-Baselines3 {major_version}", "jaxtransfer")
    if not member_names >= {"data", "policy.pth"}:
        raise CheckpointError(base.UNKNOWN_FORMAT)
    metadata = json.loads(archive.read("data"))
    state_dict = pytorch.load_arrays(archive.read("policy.pth"))
    return _build_checkpoint(metadata, state_dict)


def _build_checkpoint(
    metadata: Mapping[str, Any], state_dict: Mapping[str, np.ndarray]
) -> ExternalCheckpoint:
    # `metadata` stores each pickled object's attributes as strings, next to the pickle.
    if "n" not in metadata["action_space"]:
        raise CheckpointError("its action_space must be Discrete")
    root_modules = {key.split(".")[0] for key in state_dict}
    default_activation = "ReLU"
    if "q_net" in root_modules:
        layers = pytorch.extract_layers(state_dict, _DQN_MODULES)
        head_config = base.SCALAR_HEAD
    elif "quantile_net" in root_modules:
        action_count = int(metadata["action_space"]["n"])
        layers = pytorch.extract_layers(state_dict, _QR_DQN_MODULES)
        layers[-1] = _transpose_quantile_outputs(layers[-1], action_count)
        quantile_count = len(layers[-1]["bias"]) // action_count
        head_config = {"network.head.kind": "quantile", "network.head.atoms": quantile_count}
    elif root_modules >= {"action_net", "value_net"} and "lstm_actor" not in root_modules:
        layers = pytorch.extract_layers(state_dict, _POLICY_MODULES)
        head_config = base.SCALAR_HEAD | {"network.head.kind": "policy"}
        default_activation = "Tanh"
    else:
        raise CheckpointError(
            f"its modules {sorted(root_modules)} do not match DQN, QR-DQN, PPO or A2C"
        )
    _check_policy(metadata)
    stored_config = head_config | {"steps": metadata.get("num_timesteps")}
    if "Dict" in metadata.get("observation_space", {}).get(":type:", ""):
        stored_config["env.frame_stack"] = 1  # `VecFrameStack` would stack each key separately.
    # NatureCNN reads bytes, which `VecNormalize` would have replaced by floats.
    is_mlp = layers[0]["kernel"].ndim == 2
    # Only off-policy algorithms also store this observation without `VecNormalize`.
    may_be_normalized = is_mlp and metadata.get("_last_original_obs") is not None
    return ExternalCheckpoint(
        "Stable-Baselines3",
        layers,
        stored_config,
        _DEFAULT_CONFIG,
        activations=_get_activations(metadata, layers, default_activation),
        may_be_normalized=may_be_normalized,
    )


def apply_vec_normalize(checkpoint: ExternalCheckpoint, content: bytes) -> ExternalCheckpoint:
    """Returns `checkpoint` with the statistics that `VecNormalize.save` wrote as `content`."""
    with base.convert_parse_errors():
        wrapper = safe_pickle.load_pickle(content)
        if type(wrapper).__name__ != "VecNormalize":
            raise CheckpointError("vec_normalize must be a file that VecNormalize.save wrote")
        statistics = _read_statistics(wrapper.state) if wrapper.state["norm_obs"] else None
    first_kernel = checkpoint.layers[0]["kernel"]
    if statistics and (len(statistics.mean),) != first_kernel.shape[:-1]:
        raise CheckpointError(
            f"it has statistics of {len(statistics.mean):,} values, but the first kernel has shape "
            f"{first_kernel.shape}. VecNormalize must be the outermost wrapper of an MLP policy"
        )
    return dataclasses.replace(checkpoint, input_statistics=statistics, may_be_normalized=False)


def _read_statistics(attributes: Mapping[str, Any]) -> StandardizeConfig:
    if isinstance(attributes["obs_rms"], dict):
        raise CheckpointError("it normalizes a Dict observation, but only a Box is supported")
    moments = attributes["obs_rms"].state
    mean = safe_pickle.as_array(moments["mean"]).ravel()
    variance = safe_pickle.as_array(moments["var"]).ravel()
    std = np.sqrt(variance + attributes["epsilon"])
    clip = min(attributes["clip_obs"], float(np.finfo(np.float32).max))
    return StandardizeConfig(mean=mean.tolist(), std=std.tolist(), clip=clip)


def _transpose_quantile_outputs(layer: LayerParams, action_count: int) -> LayerParams:
    """Reorders the units of `layer` from `[quantiles, actions]` to `[actions, quantiles]`."""
    return {
        name: x.reshape(*x.shape[:-1], -1, action_count).swapaxes(-1, -2).reshape(x.shape)
        for name, x in layer.items()
    }


def _check_policy(metadata: Mapping[str, Any]) -> None:
    """Rejects the options under which the same weights would select different actions."""
    policy_module = metadata.get("policy_class", {}).get("__module__")
    if policy_module and policy_module not in _POLICY_CLASS_MODULES:
        raise CheckpointError(
            f"its policy_class is from {policy_module}, whose code the file does not store. "
            "Only the standard policies of DQN, QR-DQN, PPO and A2C are supported"
        )
    policy_kwargs = metadata.get("policy_kwargs", {})
    extractor = _parse_class_name(policy_kwargs.get("features_extractor_class", "NatureCNN"))
    if extractor not in ("NatureCNN", "FlattenExtractor"):
        raise CheckpointError(
            f"features_extractor_class={extractor} must be NatureCNN or FlattenExtractor, because "
            "the file does not store an extractor's code"
        )
    if not policy_kwargs.get("normalize_images", True):
        raise CheckpointError("it has normalize_images=False, so its input scale is unknown")


def _get_activations(
    metadata: Mapping[str, Any], layers: list[LayerParams], default_class_name: str
) -> dict[int, str]:
    """Returns the activation of each hidden layer after the features extractor, by index."""
    first_index = _NATURE_LAYER_COUNT if layers[0]["kernel"].ndim == 4 else 0
    indices = range(first_index, len(layers) - 1)
    class_repr = metadata.get("policy_kwargs", {}).get("activation_fn", default_class_name)
    class_name = class_repr.removeprefix(_ACTIVATION_PREFIX).removesuffix("'>")
    if indices and class_name not in _ACTIVATION_BY_CLASS_NAME:
        raise CheckpointError(
            f"activation_fn={class_repr} must be one of the classes "
            f"{', '.join(_ACTIVATION_BY_CLASS_NAME)} of torch.nn"
        )
    return dict.fromkeys(indices, _ACTIVATION_BY_CLASS_NAME[class_name])


def _parse_class_name(class_repr: str) -> str:
    """Returns "NatureCNN" for "<class 'stable_baselines3.common.torch_layers.NatureCNN'>"."""
    return class_repr.removesuffix("'>").rpartition(".")[2]
