"""Finds the corresponding layers of two networks by their connectivity, not by their names."""

from collections.abc import Collection
from typing import NamedTuple

from jaxtransfer.wiring import INPUT, Axis, Layer, Wiring


class LayerMatch(NamedTuple):
    """Maps the target's layers and groups to their counterparts in a source, where they exist."""

    layers: dict[str, str]
    groups: dict[str, str]


def match_layers(target: Wiring, source: Wiring, transferable: Collection[str]) -> LayerMatch:
    """Matches the hidden layers of two networks, starting at the input.

    Two layers correspond if they have the same `form`, and read corresponding units from feature
    maps of the same size. Widths, kernel sizes, padding and normalization may differ.

    Args:
        target: The target's wiring.
        source: The source's wiring.
        transferable: The paths of the target's layers that may be matched.

    Returns:
        The source's layer and group for each of the target's that has a counterpart.
    """
    match = LayerMatch(layers={}, groups={INPUT: INPUT})

    def translate_axis(axis: Axis) -> Axis:
        matched_spans = (span for span in axis if span.group in match.groups)
        return tuple(span._replace(group=match.groups[span.group]) for span in matched_spans)

    def is_compatible(target_layer: Layer, source_layer: Layer) -> bool:
        if target_layer.form != source_layer.form or source_layer.is_output:
            return False
        if target_layer.inputs:
            return translate_axis(target_layer.inputs) == source_layer.inputs
        return translate_axis(target_layer.outputs) == source_layer.outputs

    for path, layer in target.layers.items():
        if path not in transferable or layer.is_output:
            continue
        compatible = [name for name in source.layers if is_compatible(layer, source.layers[name])]
        candidates = [name for name in compatible if name not in match.layers.values()]
        if not candidates and layer.form == "dense":
            # A value stream that the source lacks starts as a second copy of its hidden layer.
            candidates = compatible
        if not candidates:
            continue
        source_path = path if path in candidates else candidates[0]
        match.layers[path] = source_path
        if path in target.groups:
            match.groups[path] = source_path
    return match
