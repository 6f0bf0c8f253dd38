"""Builds the `Wiring` of a network from its config."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxtransfer.config.network import (
    ConvConfig,
    CustomConfig,
    DenseConfig,
    HeadConfig,
    LayerConfig,
    ResidualConfig,
    StandardizeConfig,
)
from jaxtransfer.networks.network import Network, get_layer_name, has_spatial_join
from jaxtransfer.wiring import INPUT, Axis, Layer, Span, Wiring


class _ActivationSpec(NamedTuple):
    """The output of one layer, which is the input of the next."""

    axis: Axis
    """The layout of its units after flattening."""
    transforms: tuple[str, ...] = ()
    """The operations applied since the layer that created the units, such as pooling."""
    gain: float = 1.0
    """A constant factor on the activations."""


def build_wiring(network: Network, action_names: Sequence[str] | None = None) -> Wiring:
    """Builds the graph of unit groups and layers on which surgery operates.

    Args:
        network: The network to describe.
        action_names: The labels of the output units. If None, no unit is labeled.

    Returns:
        The wiring. Each group of units is named by the path of the layer that creates it.
    """
    config = network.config
    builder = _WiringBuilder(network)
    columns = []
    for index, (column, center) in enumerate(zip(config.columns, config.centers, strict=True)):
        transforms = ("centered",) if center else ()
        inputs = _ActivationSpec(builder.input_axis, transforms, config.input_gain)
        columns.append(builder.add_stack(f"column_{index}", column, inputs))
    join_inputs = _concatenate_columns(columns, has_spatial_join(config))
    features = builder.add_stack("join", config.join, join_inputs)
    builder.add_head(config.head, features)

    labels: dict[str, Sequence[str]] = {}
    if action_names:
        labels["head/output"] = action_names
        if "head/value_output" in builder.layers:
            labels["head/value_output"] = ("value",)
    return Wiring(builder.groups, builder.layers, labels)


def _concatenate_columns(columns: Sequence[_ActivationSpec], is_spatial: bool) -> _ActivationSpec:
    if len(columns) == 1:
        return columns[0]
    axis = tuple(span for column in columns for span in column.axis)
    transforms = tuple(transform for column in columns for transform in column.transforms)
    if is_spatial:
        # Flattening would interleave the columns' channels, which an `Axis` cannot represent.
        # The config therefore requires that a convolution comes first in such a join.
        axis = _get_channel_axis(axis)
    return _ActivationSpec(axis, transforms)


def _get_channel_axis(axis: Axis) -> Axis:
    """Returns `axis` without its spatial positions."""
    return tuple(Span(span.group) for span in axis)


def _describe_head(head: HeadConfig) -> str:
    """Returns the `Layer.form` of the output layers."""
    form = f"{head.kind} head"
    if head.outputs_per_action > 1:
        form += f" of {head.atoms} atoms"
    if head.has_support:
        form += f" from {head.v_min:g} to {head.v_max:g}"
    return form


class _WiringBuilder:
    """Accumulates `groups` and `layers`, in forward-pass order."""

    def __init__(self, network: Network) -> None:
        state_shape = network.state_spec.shape
        pixel_count = math.prod(state_shape[1:3]) if len(state_shape) > 2 else 1
        self._activation_shapes = network.activation_shapes
        self._num_actions = network.num_actions
        self.input_axis = (Span(INPUT, pixel_count),)
        self.groups = {INPUT: math.prod(state_shape) // pixel_count}
        self.layers: dict[str, Layer] = {}

    def add_stack(
        self, prefix: str, layer_configs: Sequence[LayerConfig], x: _ActivationSpec
    ) -> _ActivationSpec:
        """Adds the layers of a column or the join, with input `x`, and returns their output."""
        for index, layer in enumerate(layer_configs):
            path = f"{prefix}/{get_layer_name(layer, index)}"
            *spatial_shape, units = self._activation_shapes[path][1:]
            match layer:
                case ConvConfig():
                    self._add_affine_layer(path, layer, x._replace(axis=_get_channel_axis(x.axis)))
                case DenseConfig():
                    self._add_affine_layer(path, layer, x)
                case ResidualConfig():
                    self._add_residual_block(path, layer, x)
                case StandardizeConfig():
                    # It keeps the layout of its inputs, and a gain does not commute with it.
                    transforms = (*x.transforms, f"{x.gain} {layer.model_dump_json()}")
                    x = _ActivationSpec(x.axis, transforms)
                    continue
                case CustomConfig():
                    # Its structure is unknown, so it has no axes and is only copied as a whole.
                    self.groups[path] = units
                    self.layers[path] = Layer(form="custom", operation=f"{x.transforms} {x.gain}")
            if path in self.groups:
                x = _ActivationSpec((Span(path),))
            else:
                x = x._replace(transforms=(*x.transforms, layer.model_dump_json()))
            x = x._replace(axis=(Span(x.axis[0].group, math.prod(spatial_shape)),))
        return x

    def add_head(self, head: HeadConfig, features: _ActivationSpec) -> None:
        """Adds the embedding, hidden and output layers of `head`."""
        if head.kind == "implicit":
            form = f"{head.cosines} cosines"
            self.layers["head/embedding"] = Layer(outputs=features.axis, form=form)
            features = features._replace(transforms=(*features.transforms, form))
        self._add_stream("head/", head, features, self._num_actions)
        if head.dueling or head.baseline:
            self._add_stream("head/value_", head, features, 1)

    def _add_stream(
        self, prefix: str, head: HeadConfig, x: _ActivationSpec, output_count: int
    ) -> None:
        if head.hidden_layer:
            self._add_affine_layer(f"{prefix}hidden", head.hidden_layer, x)
            x = _ActivationSpec((Span(f"{prefix}hidden"),))
        path = f"{prefix}output"
        self.groups[path] = output_count
        outputs = (Span(path, inner=head.outputs_per_action),)
        form = _describe_head(head)
        self.layers[path] = Layer(
            x.axis, outputs, form, str(x.transforms), gain=x.gain, is_output=True
        )

    def _add_affine_layer(
        self, path: str, layer: ConvConfig | DenseConfig, x: _ActivationSpec
    ) -> None:
        form = f"conv/{layer.stride}" if isinstance(layer, ConvConfig) else "dense"
        if layer.activation != "relu":
            form += f" {layer.activation}"  # Under another activation, units are distilled.
        operation = f"{x.transforms} {layer.model_dump_json(exclude={'units', 'norm'})}"
        self.groups[path] = layer.units
        self.layers[path] = Layer(x.axis, (Span(path),), form, operation, layer.norm_groups, x.gain)

    def _add_residual_block(self, path: str, layer: ResidualConfig, x: _ActivationSpec) -> None:
        first_path = f"{path}/first"
        skip_axis = _get_channel_axis(x.axis)
        inner_axis = (Span(first_path),)
        units = self.groups[skip_axis[0].group]
        norm_groups = (units,) if layer.spectral_norm else ()
        operation = f"{x.transforms} {x.gain} {layer.model_dump_json()}"
        self.groups[first_path] = units
        self.layers[first_path] = Layer(skip_axis, inner_axis, "residual", operation, norm_groups)
        self.layers[f"{path}/second"] = Layer(
            inner_axis, skip_axis, "residual", operation, norm_groups
        )
