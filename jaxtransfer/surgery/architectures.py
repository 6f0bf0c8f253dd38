"""Derives the architecture of a graft's target network from those of its sources."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxtransfer.config.network import (
    AdaptivePoolConfig,
    ConvConfig,
    DenseConfig,
    HeadConfig,
    LayerConfig,
    NetworkConfig,
    StandardizeConfig,
    StripPoolConfig,
)
from jaxtransfer.surgery.planners import count_kept_units

TOWER_JOIN_FRACTION = 0.75
"""The width of the layers after the towers, as a fraction of the nearest source's."""

_FLATTENING_LAYERS = (StripPoolConfig, DenseConfig, StandardizeConfig)


def merge_networks(networks: Sequence[NetworkConfig], keep: float = 1.0) -> NetworkConfig:
    """Resizes the first network so that each layer holds units of every network.

    Args:
        networks: Networks with equal `get_layer_signature`. A single one is only narrowed.
        keep: The fraction of each network's units to hold.

    Returns:
        The first network with the new layer widths.
    """
    columns = zip(*(network.columns for network in networks), strict=True)
    return networks[0].model_copy(
        update={
            "columns": tuple(_merge_stacks(stacks, keep) for stacks in columns),
            "join": _merge_stacks([network.join for network in networks], keep),
            "head": _merge_heads([network.head for network in networks], keep),
        }
    )


def get_layer_signature(network: NetworkConfig) -> tuple[object, ...]:
    """Returns a value that is equal for networks whose hidden layers differ only in width."""
    unit_width = merge_networks([network], keep=0)
    return unit_width.columns, unit_width.join, unit_width.head.hidden_layer, unit_width.centers


def get_sequential_layers(network: NetworkConfig) -> tuple[LayerConfig, ...] | None:
    """Returns all hidden layers in order, or None if `network` has several columns."""
    if len(network.columns) > 1:
        return None
    layers = (*network.columns[0], *network.join)
    hidden_layer = network.head.hidden_layer
    return (*layers, hidden_layer) if hidden_layer else layers


def get_image_layers(column: Sequence[LayerConfig]) -> tuple[LayerConfig, ...]:
    """Returns the leading layers of `column` whose outputs are feature maps."""
    return tuple(
        itertools.takewhile(lambda layer: not isinstance(layer, _FLATTENING_LAYERS), column)
    )


def stack_as_columns(networks: Sequence[NetworkConfig], keep: float) -> NetworkConfig:
    """Builds a network with one column for each of `networks`.

    Args:
        networks: Networks with one column each, whose hidden layers become the columns.
        keep: The fraction of each layer's units to hold.

    Returns:
        A network whose columns feed the output layers of the first network.
    """
    columns = [get_sequential_layers(network) or () for network in networks]
    return networks[0].model_copy(
        update={
            "columns": tuple(_merge_stacks([column], keep) for column in columns),
            "join": (),
            "head": networks[0].head.model_copy(update={"hidden": 0, "norm": False}),
            "centre": _collapse_flags([network.centers[0] for network in networks]),
        }
    )


def build_towers(
    networks: Sequence[NetworkConfig], keep: float, map_sizes: Sequence[int]
) -> NetworkConfig:
    """Builds the network of the `towers` strategy, with one tower for each source column.

    Args:
        networks: The sources' networks, nearest first.
        keep: The fraction of each layer's units that a tower holds.
        map_sizes: For each column, the side of the feature map after its `get_image_layers`, or 0
            if there is none. Larger maps are pooled to the smallest.

    Returns:
        A network whose towers feed a new 3x3 convolution and dense layers. If a map size is 0,
        the towers are entire columns, and their flattened outputs feed the head.
    """
    nearest = networks[0]
    min_size = min(map_sizes)
    columns = [column for network in networks for column in network.columns]
    join: list[LayerConfig] = []
    if min_size:
        join = _build_tower_join(nearest)
        columns = [
            _build_tower(column, map_size, min_size)
            for column, map_size in zip(columns, map_sizes, strict=True)
        ]
    return nearest.model_copy(
        update={
            "columns": tuple(_merge_stacks([column], keep) for column in columns),
            "join": _merge_stacks([join], TOWER_JOIN_FRACTION),
            "head": _merge_heads([nearest.head], TOWER_JOIN_FRACTION),
            "centre": _collapse_flags([flag for network in networks for flag in network.centers]),
        }
    )


def _build_tower(
    column: Sequence[LayerConfig], map_size: int, output_size: int
) -> tuple[LayerConfig, ...]:
    layers = get_image_layers(column)
    if map_size > output_size:
        return (*layers, AdaptivePoolConfig(size=output_size))
    return layers


def _build_tower_join(network: NetworkConfig) -> list[LayerConfig]:
    """Returns a 3x3 convolution as wide as the last one of `network`, then its flat layers."""
    column = network.columns[0]
    convolutions = [layer for layer in column if isinstance(layer, ConvConfig)]
    join: list[LayerConfig] = []
    if convolutions:
        last = convolutions[-1]
        join.append(ConvConfig(units=last.units, kernel=3, padding="same", norm=last.norm))
    join += [layer for layer in (*column, *network.join) if isinstance(layer, _FLATTENING_LAYERS)]
    return join


def _merge_layers(layers: Sequence[Any], keep: float) -> Any:
    """Returns one layer with the fraction `keep` of each layer's units, normalized separately."""
    if not isinstance(layers[0], ConvConfig | DenseConfig):
        return layers[0]
    widths = [count_kept_units(layer.units, keep) for layer in layers]
    norm_groups = [size for layer in layers for size in layer.norm_groups]
    if norm_groups and keep != 1:
        norm_groups = widths
    norm = tuple(norm_groups) if len(norm_groups) > 1 else bool(norm_groups)
    return layers[0].model_copy(update={"units": sum(widths), "norm": norm})


def _merge_stacks(stacks: Sequence[Sequence[LayerConfig]], keep: float) -> tuple[LayerConfig, ...]:
    return tuple(_merge_layers(layers, keep) for layers in zip(*stacks, strict=True))


def _merge_heads(heads: Sequence[HeadConfig], keep: float) -> HeadConfig:
    if not heads[0].hidden:
        return heads[0]
    hidden = _merge_layers([head.hidden_layer for head in heads], keep)
    return heads[0].model_copy(update={"hidden": hidden.units, "norm": hidden.norm})


def _collapse_flags(flags: list[bool]) -> bool | tuple[bool, ...]:
    """Returns a single flag if all of `flags` are equal."""
    return flags[0] if len(set(flags)) == 1 else tuple(flags)
