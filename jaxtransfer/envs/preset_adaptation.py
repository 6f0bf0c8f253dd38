"""Adapts a preset to the observations of a game."""

import logging
import math
from collections.abc import Iterator, Sequence

from jaxtransfer.config import NetworkConfig, ProtocolConfig, games, presets, tables
from jaxtransfer.config.network import ConvConfig, LayerConfig, PoolConfig, ResidualConfig
from jaxtransfer.envs.factory import get_env_spec

_logger = logging.getLogger(__name__)


def load_adapted_preset(name: str, game: str) -> tables.Table:
    """Returns the settings of a preset for `game`, with its torso expanded to layers.

    A game without large images takes the preset's MLP. On a Gymnasium environment, convolutions are
    padded where they would ignore the last rows or columns, and stacked frames are not restacked.
    """
    spec = get_env_spec(game, ProtocolConfig(screen="any"))
    table = presets.load_preset(name, spec.has_large_images, game in games.SMALL_TASKS)
    network = NetworkConfig.parse(table["network"])
    table["network"] = network.to_dict()
    if not game.startswith(games.GYMNASIUM_PREFIX):
        return table
    changes: tables.Table = {
        f"{key}.padding": "same" for key in _find_cropping_layers(network, spec.frame_shape)
    }
    if spec.has_images:
        changes["env.frame_stack"] = 1 if spec.is_stacked else ProtocolConfig().frame_stack
    return tables.apply_overrides(table, changes)


def warn_about_cropping(game: str, protocol: ProtocolConfig, network: NetworkConfig) -> None:
    """Logs the convolutions of the user's `network` that ignore part of a Gymnasium frame."""
    if not game.startswith(games.GYMNASIUM_PREFIX):
        return
    frame_shape = get_env_spec(game, protocol).frame_shape
    for key in _find_cropping_layers(network, frame_shape):
        _logger.warning(
            "%s has padding=valid, and ignores the last rows or columns of %s's frames of shape "
            "%s. Give it padding=same.",
            key,
            game,
            list(frame_shape),
        )


def _find_cropping_layers(network: NetworkConfig, frame_shape: tuple[int, ...]) -> list[str]:
    if len(frame_shape) < 2:
        return []
    return [
        f"network.columns.{column_index}.{index}"
        for column_index, column in enumerate(network.columns)
        for index in _find_cropping_indices(column, frame_shape[:2])
    ]


def _find_cropping_indices(column: Sequence[LayerConfig], sizes: Sequence[int]) -> Iterator[int]:
    """Yields each convolution that needs padding, given that those before it have received it."""
    for index, layer in enumerate(column):
        if isinstance(layer, ResidualConfig):
            continue
        if not isinstance(layer, ConvConfig | PoolConfig):
            return
        if isinstance(layer, ConvConfig) and layer.padding == "valid":
            offsets = [size - layer.kernel for size in sizes]
            if all(offset >= 0 and offset % layer.stride == 0 for offset in offsets):
                sizes = [offset // layer.stride + 1 for offset in offsets]
                continue
            yield index
        sizes = [math.ceil(size / layer.stride) for size in sizes]
