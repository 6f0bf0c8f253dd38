"""PyTorch equivalents of jaxtransfer's network, optimizer and environments, for the peers."""

import math
import os
from typing import Any

import envpool
import torch
from torch import nn

ConfigDict = dict[str, Any]

FRAME_SHAPE = (84, 84)


def configure_torch() -> None:
    """Uses every core, and on a GPU the fastest kernels at the precision that JAX uses there."""
    torch.set_num_threads(count_cores())
    torch.backends.cudnn.benchmark = True
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def make_envpool(config: ConfigDict, stack_size: int) -> Any:
    env_config = config["env"]
    return envpool.make_gymnasium(
        f"{config['game']}-v5",
        num_envs=env_config["num_envs"],
        num_threads=min(count_cores(), env_config["num_envs"]),
        stack_num=stack_size,
        frame_skip=env_config["frame_skip"],
        repeat_action_probability=env_config["sticky_actions"],
        noop_max=1,
        use_fire_reset=False,
    )


def select_optimizer(config: ConfigDict) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """Returns the optimizer class, and its keyword arguments other than the learning rate."""
    weight_decay = config["agent"]["weight_decay"]
    optimizer_class = torch.optim.AdamW if weight_decay else torch.optim.Adam
    return optimizer_class, {"eps": config["agent"]["optimizer_eps"], "weight_decay": weight_decay}


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over axis 1."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class StripPool(nn.Module):
    """Concatenates each feature map's column maxima and row maxima."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x.amax(2), x.amax(3)], dim=2)


class QNetwork(nn.Module):
    """Maps states in [0, 1] to Q-values. The head is always scalar and has no noisy layers."""

    def __init__(self, config: ConfigDict, num_actions: int, channels_last: bool) -> None:
        super().__init__()
        network = config["network"]
        head = network["head"]
        self.center = network["centre"]
        self.input_gain = network["input_gain"]
        self.channels_last = channels_last

        (column,) = network["columns"]
        layers = column + network["join"]
        spatial_layers = [layer for layer in layers if layer["kind"] != "dense"]
        dense_layers = [layer for layer in layers if layer["kind"] == "dense"]
        input_shape = (config["env"]["frame_stack"], *FRAME_SHAPE)
        self.convolutions, map_shape = _build_layers(spatial_layers, input_shape)
        self.dense, feature_shape = _build_layers(dense_layers, (math.prod(map_shape),))

        hidden = {"kind": "dense", "units": head["hidden"], "norm": head["norm"], "relu": True}
        hidden_layers = [hidden] if head["hidden"] else []
        output_sizes = (num_actions, 1) if head["dueling"] else (num_actions,)
        self.streams = nn.ModuleList()
        for output_size in output_sizes:
            stream, (input_size,) = _build_layers(hidden_layers, feature_shape)
            self.streams.append(stream.append(nn.Linear(input_size, output_size)))
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.center:
            x = x - x[:, -1:].mean(dim=(2, 3), keepdim=True)
        x = self.convolutions(x if self.input_gain == 1 else x * self.input_gain)
        x = self.dense((x.movedim(1, -1) if self.channels_last else x).flatten(1))
        outputs = [stream(x) for stream in self.streams]
        if len(outputs) == 1:
            return outputs[0]
        advantages, value = outputs
        return advantages - advantages.mean(dim=1, keepdim=True) + value


def _build_layers(
    layers: list[ConfigDict], shape: tuple[int, ...]
) -> tuple[nn.Sequential, tuple[int, ...]]:
    """Returns the modules of `layers` for inputs of `shape`, and the shape of their output."""
    modules = nn.Sequential()
    for layer in layers:
        if layer["kind"] == "dense":
            modules.append(nn.Linear(shape[0], layer["units"]))
        elif layer["kind"] == "conv":
            padding = (layer["kernel"] - 1) // 2 if layer["padding"] == "same" else 0
            modules.append(
                nn.Conv2d(shape[0], layer["units"], layer["kernel"], layer["stride"], padding)
            )
        elif layer["kind"] == "strip_pool":
            modules.append(StripPool())
        else:
            raise NotImplementedError(f"Layer kind={layer['kind']!r} has no PyTorch equivalent.")
        shape = tuple(modules[-1](torch.zeros(1, *shape)).shape[1:])
        if layer.get("norm"):
            modules.append(ChannelNorm(layer["units"]))
        if layer.get("relu"):
            modules.append(nn.ReLU(inplace=True))
    return modules, shape
