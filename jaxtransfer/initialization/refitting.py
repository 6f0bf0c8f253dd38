"""Refits a graft's units to their activations in the sources, on the target's states."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxtransfer.initialization.distillation import TeacherDataset, distill_network
from jaxtransfer.initialization.state_sampling import subsample_evenly
from jaxtransfer.models.model import Model
from jaxtransfer.pytrees import Params, get_subtree, replace_subtree
from jaxtransfer.surgery import LayerCopyResult, Plan, adjustments
from jaxtransfer.surgery.masks import broadcast_mask
from jaxtransfer.wiring import INPUT

_SAMPLES_PER_WEIGHT = 50
_MIN_STATE_COUNT = 256


def replace_layer(model: Model, path: str, layer: Params) -> Model:
    return dataclasses.replace(model, params=replace_subtree(model.params, path, layer))


def _to_matrix(x: np.ndarray) -> np.ndarray:
    """Returns `[samples, units]`, in which each position of a feature map is a sample."""
    return x.reshape(-1, x.shape[-1])


@dataclasses.dataclass(frozen=True)
class Refitter:
    """Each method takes the grafted model, and returns one with adjusted parameters."""

    sources: Sequence[Model]
    plan: Plan
    copied: Mapping[str, LayerCopyResult]
    states: np.ndarray

    def refit_layer(self, model: Model, path: str) -> Model | None:
        """Regresses a layer's copied units, on their new inputs, to their values in the sources.

        Returns None if the layer is not linear, or if its feature maps differ in size from those
        of every source.
        """
        layer = get_subtree(model.params, path)
        input_shape, linear_shape = model.get_trace_shapes(path, "inputs", "linear")
        if input_shape is None or linear_shape is None:
            return None
        state_count = _SAMPLES_PER_WEIGHT * input_shape[-1] // math.prod(linear_shape[:-1])
        states = subsample_evenly(self.states, max(state_count, _MIN_STATE_COUNT))
        has_norm = "norm_scale" in layer

        unit_parts = []
        value_parts = []
        for index, (target_units, source_units) in self.copied[path].outputs.items():
            source_path = self.plan.layers[path][index]
            linear, normalized = self.sources[index].trace_layer(
                states, source_path, "linear", "normalized"
            )
            if linear.shape[1:-1] == linear_shape[1:-1]:
                values = [_to_matrix(linear if has_norm else normalized), _to_matrix(normalized)]
                unit_parts.append(target_units)
                value_parts.append(np.stack(values)[..., source_units])
        if not unit_parts:
            return None
        units = np.concatenate(unit_parts)
        expected_linear, expected_normalized = np.concatenate(value_parts, axis=-1)

        inputs, actual_linear = map(_to_matrix, model.trace_layer(states, path, "inputs", "linear"))
        residuals = expected_linear - actual_linear[:, units]
        input_mask = self._get_input_mask(model, path)
        layer = adjustments.refit_linear_layer(layer, units, input_mask, inputs, residuals)
        if has_norm:
            (normalized,) = replace_layer(model, path, layer).trace_layer(
                states, path, "normalized"
            )
            actual_normalized = _to_matrix(normalized)[:, units]
            layer = adjustments.refit_norm(layer, units, actual_normalized, expected_normalized)
        return replace_layer(model, path, layer)

    def distill_units(self, model: Model, update_count: int, seed: int) -> tuple[Model, float]:
        """Trains the units that have no counterpart to copy, to encode the sources' features."""
        teachers = sorted({index for indices in self.plan.distilled.values() for index in indices})
        datasets = [
            TeacherDataset(self.states, self.sources[index].features(self.states))
            for index in teachers
        ]
        distilled_mask = self.plan.get_masks(model.wiring, lambda origin: origin.group is None)
        params, loss = distill_network(
            model.network,
            model.params,
            datasets,
            update_count=update_count,
            seed=seed,
            trainable_mask=broadcast_mask(distilled_mask, model.params),
        )
        return dataclasses.replace(model, params=params), loss

    def rescale_units(self, model: Model, random_model: Model) -> Model:
        """Scales each layer's transferred units to the pre-activation RMS of `random_model`."""
        states = subsample_evenly(self.states, _MIN_STATE_COUNT)
        masks = self.plan.get_masks(model.wiring)
        for path in model.hidden_layers:
            if not masks[path].any():
                continue
            (actual,) = model.trace_layer(states, path, "linear")
            (reference,) = random_model.trace_layer(states, path, "linear")
            actual_rms = np.sqrt(np.mean(actual[..., masks[path]] ** 2))
            factor = float(np.sqrt(np.mean(reference**2)) / actual_rms) if actual_rms else 1.0
            layer = get_subtree(model.params, path)
            scaled = adjustments.shrink_and_perturb(layer, layer, masks[path], factor)
            model = replace_layer(model, path, scaled)
        return model

    def _get_input_mask(self, model: Model, path: str) -> np.ndarray:
        """Returns the inputs that a refit may use: observations and transferred units.

        Distilled units count only for an output layer, which is refitted after the distillation.
        """
        layer = model.wiring.layers[path]
        mask = []
        for group, unit, _ in model.wiring.list_units(layer.inputs):
            origin = self.plan.units[group][unit] if group in self.plan.units else None
            mask.append(group == INPUT or bool(origin and (origin.group or layer.is_output)))
        return np.array(mask)
