"""The connectivity of a network: the units that each axis of each parameter indexes.

Surgery uses nothing else of a network. A unit is a channel of a convolution, or a neuron of a
dense layer.
"""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from jaxtransfer.errors import InputError
from jaxtransfer.pytrees import Params, get_subtree

INPUT = "input"
"""The group of the observation's channels, which have the same meaning in every network."""


class Span(NamedTuple):
    """A contiguous range of an axis, laid out as `[outer, units of group, inner]`.

    A flattened feature map has `outer` = rows x columns. An output layer has `inner` = atoms.
    """

    group: str
    outer: int = 1
    inner: int = 1


type Axis = tuple[Span, ...]
"""Concatenated spans. An axis without spans, such as a kernel's rows, indexes no units."""

type AxisEntry = tuple[str, int, tuple[int, ...]]
"""One index of an axis: its group, its unit, and its position among that unit's indices."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """The connectivity of one layer's parameters.

    Attributes:
        inputs: The units on the second to last axis of each kernel.
        outputs: The units on the last axis of every parameter.
        form: The properties that must be equal for weights to be transferable between two layers,
            such as the layer type and the stride.
        operation: The remaining properties that the weights do not determine, such as padding.
            Equal weights compute equal outputs only under equal operations.
        norm_groups: The sizes of the consecutive groups of output units with a joint normalization.
        gain: A constant factor on the inputs.
        is_output: Whether this is an output layer of the network.
    """

    inputs: Axis = ()
    outputs: Axis = ()
    form: str = ""
    operation: str = ""
    norm_groups: tuple[int, ...] = ()
    gain: float = 1.0
    is_output: bool = False


@dataclasses.dataclass(frozen=True)
class Wiring:
    """A network as groups of units and the layers between them, in topological order.

    Attributes:
        groups: The number of units in each group, which is named after the layer that produces
            it. A residual stream is one group.
        layers: Each layer, by the path of the subtree that holds its parameters.
        labels: For each output layer, the name of each unit, such as its action.
    """

    groups: Mapping[str, int]
    layers: Mapping[str, Layer]
    labels: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def sequential(cls, params: Params, order: Sequence[str]) -> Self:
        """Infers the wiring of a network in which each layer reads the previous one.

        Args:
            params: The parameters. Each layer has a `kernel` in Flax's layout, and feature maps
                are flattened in the order row, column, channel.
            order: The paths of the layers, from input to output.

        Returns:
            The wiring, with the last layer of `order` as its output layer.

        Raises:
            InputError: If a layer's input size is not a multiple of the previous layer's width.
        """
        kernel_shapes = [get_subtree(params, path)["kernel"].shape for path in order]
        groups = {INPUT: kernel_shapes[0][-2]}
        layers = {}
        input_group = INPUT
        for path, shape in zip(order, kernel_shapes, strict=True):
            position_count, remainder = divmod(shape[-2], groups[input_group])
            if remainder:
                raise InputError(
                    f"Layer {path} has {shape[-2]} inputs, which is not a multiple of the "
                    f"{groups[input_group]} units of {input_group}. Check order={list(order)}."
                )
            groups[path] = shape[-1]
            layers[path] = Layer(
                inputs=(Span(input_group, position_count),),
                outputs=(Span(path),),
                form="dense" if len(shape) == 2 else "conv",
                operation=str(shape[:-2]),
                is_output=path == order[-1],
            )
            input_group = path
        return cls(groups, layers)

    def list_units(self, axis: Axis) -> list[AxisEntry]:
        """Returns the group, the unit and the position of each index of `axis`."""
        return [
            (span.group, unit, (outer, span.outer, inner))
            for span in axis
            for outer in range(span.outer)
            for unit in range(self.groups[span.group])
            for inner in range(span.inner)
        ]

    def list_outputs(self, layer: str) -> list[AxisEntry]:
        """Returns `list_units` of a layer's output axis, or of its own group if it has no axes."""
        return self.list_units(self.layers[layer].outputs or (Span(layer),))

    def list_hidden_groups(self, layers: Collection[str]) -> list[str]:
        """Returns the groups that the hidden layers among `layers` produce."""
        return [path for path in self.groups if path in layers and not self.layers[path].is_output]

    def match_layers(self, patterns: Iterable[str], key: str) -> list[str]:
        """Finds the layers at or under any of `patterns`.

        Args:
            patterns: Glob patterns over path components, such as `conv_*`.
            key: The config key that holds `patterns`, for the error message.

        Returns:
            The paths of the matching layers, in topological order.

        Raises:
            InputError: If a pattern matches no layer.
        """
        matched: set[str] = set()
        for pattern in patterns:
            paths = {path for path in self.layers if fnmatch.fnmatch(f"/{path}/", f"*/{pattern}/*")}
            if not paths:
                names = ", ".join(self.layers)
                raise InputError(f"{key}: {pattern!r} matches none of the layers {names}.")
            matched |= paths
        return [path for path in self.layers if path in matched]
