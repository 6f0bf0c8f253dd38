"""Applies a plan to parameter trees."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.pytrees import (
    Params,
    find_shape_mismatches,
    flatten_params,
    get_subtree,
    unflatten_params,
)
from jaxtransfer.surgery.plan import Plan
from jaxtransfer.wiring import INPUT, Axis, Layer, Wiring

type _Leaves = dict[str, np.ndarray]


class Wired(NamedTuple):
    """A network's parameters with their wiring."""

    params: Params
    wiring: Wiring


class LayerCopyResult(NamedTuple):
    """The result of `graft` for one layer.

    Attributes:
        outputs: By source index, the indices of the copied outputs in the target and in the source.
        exact: Whether each copied unit computes the same function of its inputs as in its source.
    """

    outputs: dict[int, tuple[np.ndarray, np.ndarray]]
    exact: bool


class _AxisMatch(NamedTuple):
    """The indices at which an axis of the target and one of a source hold the same units."""

    target_indices: np.ndarray
    source_indices: np.ndarray
    covers_source: bool


def graft(
    target: Wired, sources: Sequence[Wired], plan: Plan
) -> tuple[Params, dict[str, LayerCopyResult]]:
    """Copies units from `sources` into `target`, without modifying any argument.

    A copied unit keeps its weights from the units of its own source, and has zero weights from all
    others. Every other unit keeps its parameters from `target`.

    Args:
        target: The target network, randomly initialized.
        sources: The source networks, in the order of the plan's source indices.
        plan: The origin of each unit of `target`.

    Returns:
        New parameters for `target`, and the result for each layer by path.

    Raises:
        InputError: If a layer without axes, such as a custom torso, has other shapes in its source.
    """
    params = unflatten_params(
        {path: np.array(leaf) for path, leaf in flatten_params(target.params).items()}
    )
    results = {}
    for path, layer in target.wiring.layers.items():
        target_leaves = flatten_params(get_subtree(params, path))
        copied_outputs = {}
        exact = True
        for source_index, source_path in plan.layers.get(path, {}).items():
            source = sources[source_index]
            source_leaves = flatten_params(get_subtree(source.params, source_path))
            source_layer = source.wiring.layers[source_path]
            match_axes = functools.partial(
                _match_axes, plan, source_index, target.wiring, source.wiring
            )
            inputs = match_axes(layer.inputs, source_layer.inputs)
            outputs = match_axes(layer.outputs, source_layer.outputs)
            if not layer.outputs:
                _copy_layer(path, target_leaves, source_leaves)
                all_units = np.arange(target.wiring.groups[path])
                copied_outputs[source_index] = (all_units, all_units)
            elif outputs.target_indices.size:
                gain = source_layer.gain / layer.gain
                kernel_inputs = inputs if layer.inputs else None
                _copy_units(target_leaves, source_leaves, kernel_inputs, outputs, gain)
                copied_outputs[source_index] = (outputs.target_indices, outputs.source_indices)
            else:
                continue
            exact &= inputs.covers_source and layer.operation == source_layer.operation
            exact &= _preserves_norm_groups(layer, source_layer, outputs)
        results[path] = LayerCopyResult(copied_outputs, exact)
    return params, results


def _match_axes(
    plan: Plan,
    source_index: int,
    target: Wiring,
    source: Wiring,
    target_axis: Axis,
    source_axis: Axis,
) -> _AxisMatch:
    """Pairs each index of `target_axis` with its origin on `source_axis`, if it has one there."""
    index_by_entry = {entry: index for index, entry in enumerate(source.list_units(source_axis))}
    pairs = []
    for index, (group, unit, position) in enumerate(target.list_units(target_axis)):
        origin = plan.units[group][unit] if group in plan.units else None
        if group == INPUT:
            entry = (group, unit, position)
        elif origin and origin.group is not None and origin.source == source_index:
            entry = (origin.group, origin.unit, position)
        else:
            continue
        if entry in index_by_entry:
            pairs.append((index, index_by_entry[entry]))
    target_indices, source_indices = np.array(pairs, int).reshape(-1, 2).T
    covers_source = sorted(source_indices) == list(range(len(index_by_entry)))
    return _AxisMatch(target_indices, source_indices, covers_source)


def _copy_layer(path: str, target_leaves: _Leaves, source_leaves: _Leaves) -> None:
    """Overwrites all of `target_leaves` in place."""
    mismatches = find_shape_mismatches(target_leaves, source_leaves)
    if mismatches:
        raise InputError(
            f"Layer {path} can only be copied whole, so its shapes must equal the source's. "
            f"{join_phrases(mismatches)}."
        )
    for name, leaf in target_leaves.items():
        leaf[...] = source_leaves[name]


def _copy_units(
    target_leaves: _Leaves,
    source_leaves: _Leaves,
    inputs: _AxisMatch | None,
    outputs: _AxisMatch,
    gain: float,
) -> None:
    """Overwrites the matched units in place, except in leaves that the source lacks (noise)."""
    for name in target_leaves.keys() & source_leaves.keys():
        target_leaf = target_leaves[name]
        source_leaf = np.asarray(source_leaves[name])
        if target_leaf.ndim == 1 or inputs is None:
            target_leaf[..., outputs.target_indices] = source_leaf[..., outputs.source_indices]
            continue
        target_leaf[..., outputs.target_indices] = 0
        target_window = _crop_center(target_leaf, source_leaf.shape)
        source_window = _crop_center(source_leaf, target_leaf.shape)
        weights = source_window[..., inputs.source_indices[:, None], outputs.source_indices]
        target_window[..., inputs.target_indices[:, None], outputs.target_indices] = gain * weights


def _crop_center(kernel: np.ndarray, max_shape: tuple[int, ...]) -> np.ndarray:
    """Returns a view of the center of `kernel`, spatially no larger than a `max_shape` kernel."""
    slices = []
    for size, max_size in zip(kernel.shape[:-2], max_shape[:-2], strict=True):
        start = max(size - max_size, 0) // 2
        slices.append(slice(start, start + max_size))
    return kernel[tuple(slices)]


def _preserves_norm_groups(target_layer: Layer, source_layer: Layer, outputs: _AxisMatch) -> bool:
    """Returns whether each copied unit is normalized with the same units as in its source."""
    if not target_layer.norm_groups or not source_layer.norm_groups:
        return target_layer.norm_groups == source_layer.norm_groups
    source_units = dict(
        zip(outputs.target_indices.tolist(), outputs.source_indices.tolist(), strict=True)
    )
    source_groups = _list_norm_groups(source_layer)
    return all(
        sorted(source_units.get(unit, -1) for unit in group) in source_groups
        for group in _list_norm_groups(target_layer)
        if any(unit in source_units for unit in group)
    )


def _list_norm_groups(layer: Layer) -> list[list[int]]:
    boundaries = itertools.accumulate(layer.norm_groups, initial=0)
    return [list(range(start, stop)) for start, stop in itertools.pairwise(boundaries)]
