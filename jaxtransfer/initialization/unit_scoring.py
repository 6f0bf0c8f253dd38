"""Scores the hidden units of a model on given states."""

import numpy as np

from jaxtransfer.config import user_code
from jaxtransfer.initialization.state_sampling import subsample_evenly
from jaxtransfer.models.model import Model
from jaxtransfer.pytrees import get_subtree
from jaxtransfer.surgery import unit_scores

_DORMANCY_STATE_COUNT = 1_000
_CHECK_STATE_COUNT = 64


def compute_mean_scores(
    model: Model,
    states: np.ndarray,
    score: unit_scores.UnitImportanceFn,
    layers: tuple[str, ...] = (),
) -> dict[str, np.ndarray]:
    """Returns `score` for each hidden layer. On feature maps, it must be a mean over states.

    Feature maps are scored in chunks of states, which bounds the memory.
    """
    layers = layers or model.hidden_layers
    kernels = {layer: get_subtree(model.params, layer)["kernel"] for layer in layers}
    parts: dict[str, list[np.ndarray]] = {layer: [] for layer in layers}
    for chunk in model.trace_chunks(states, layers, "magnitudes"):
        for layer, (activations,) in chunk.items():
            if activations.ndim == 2:
                parts[layer].append(activations)
            else:
                weight = len(activations) / len(states)
                parts[layer].append(weight * np.asarray(score(activations, kernels[layer])))
    return {
        layer: np.asarray(
            score(np.concatenate(parts[layer]), kernel) if kernel.ndim == 2 else sum(parts[layer])
        )
        for layer, kernel in kernels.items()
    }


def compute_user_scores(model: Model, states: np.ndarray, reference: str) -> dict[str, np.ndarray]:
    """Returns the user's score for each hidden layer, from one call with all the states."""
    results = {}
    for layer in model.hidden_layers:
        (activations,) = model.trace_layer(states, layer, "activations")
        kernel = get_subtree(model.params, layer)["kernel"]
        results[layer] = _call_user_score(reference, layer, activations, kernel)
    return results


def check_user_score(model: Model, reference: str) -> None:
    """Calls the user's score on random arrays with the shapes of each hidden layer of `model`."""
    rng = np.random.default_rng(0)
    for layer in model.hidden_layers:
        (shape,) = model.get_trace_shapes(layer, "activations")
        assert shape
        activations = rng.random((_CHECK_STATE_COUNT, *shape[1:]), np.float32)
        kernel = rng.random(get_subtree(model.params, layer)["kernel"].shape, np.float32)
        _call_user_score(reference, layer, activations, kernel)


def _call_user_score(
    reference: str, layer: str, activations: np.ndarray, kernel: np.ndarray
) -> np.ndarray:
    with user_code.report_errors("graft.score", reference):
        scores = np.asarray(user_code.get_object(reference)(activations, kernel), np.float64)
    if scores.shape != kernel.shape[-1:] or np.isnan(scores).any():
        actual = "NaN" if scores.shape == kernel.shape[-1:] else f"shape {list(scores.shape)}"
        problem = (
            f"must return one number for each unit of {layer}, shape [{kernel.shape[-1]}], but "
            f"returned {actual}"
        )
        raise user_code.UserCodeError.from_reference("graft.score", reference, problem)
    return scores


def find_dormant_units(model: Model, states: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a mask of the dormant units of each hidden layer."""
    states = subsample_evenly(states, _DORMANCY_STATE_COUNT)
    activities = compute_mean_scores(model, states, lambda x, _: unit_scores.compute_activity(x))
    return {
        layer: unit_scores.find_dormant_units(activity) for layer, activity in activities.items()
    }
