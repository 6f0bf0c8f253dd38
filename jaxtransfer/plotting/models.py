"""Computes the arrays and labels of a `Model` that `plotting.networks` draws."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import softmax

from jaxtransfer.errors import InputError
from jaxtransfer.models.model import Model
from jaxtransfer.plotting import networks
from jaxtransfer.plotting.style import Canvas
from jaxtransfer.pytrees import get_subtree
from jaxtransfer.surgery import Plan, entropy
from jaxtransfer.surgery.planners import count_kept_units
from jaxtransfer.surgery.report import GraftSummary

_MAX_PERPLEXITY = 30


def is_convolution(model: Model, path: str) -> bool:
    """Returns whether the layer at `path` is a convolution."""
    return _get_kernel(model, path).ndim == 4


def plot_kernels(model: Model, path: str, canvas: Canvas) -> Axes:
    """Plots the weights of the convolution at `path`, whose input is the frame stack."""
    weights = _get_kernel(model, path)
    frame_count = model.card.protocol.frame_stack
    labels = [f"t \N{MINUS SIGN} {lag}" if lag else "t" for lag in reversed(range(frame_count))]
    channels_per_frame = weights.shape[2] // frame_count
    if channels_per_frame != 1:
        labels = [f"{label}, {index}" for label in labels for index in range(channels_per_frame)]
    title = f"{model.name}: kernels of {_format_layer_name(model, path)}"
    return networks.draw_kernels(weights, labels, title, canvas)


def plot_feature_maps(model: Model, path: str, state: np.ndarray, canvas: Canvas) -> Axes:
    """Plots the activations of the convolution at `path` on one `state`."""
    (maps,) = model.trace_layer(state[None], path, "activations")
    title = f"{model.name}: feature maps of {_format_layer_name(model, path)}"
    return networks.draw_feature_maps(_get_last_frame(state), maps[0], entropy(maps), title, canvas)


def plot_entropies(
    model: Model,
    path: str,
    entropies: np.ndarray,
    state_count: int,
    keep: float | None,
    canvas: Canvas,
) -> Axes:
    """Plots the `entropies` of the layer at `path`, which are means over `state_count` states."""
    kept_count = None if keep is None else count_kept_units(len(entropies), keep)
    unit_name = "Kernel" if is_convolution(model, path) else "Unit"
    title = f"{model.name}: {_format_layer_name(model, path)} on {state_count:,} states"
    return networks.draw_entropies(entropies, kept_count, unit_name, title, canvas)


def plot_origins(model: Model, summary: GraftSummary, plan: Plan, canvas: Canvas) -> Axes:
    """Plots the origin of each unit of `model`, given the `summary` and `plan` of its graft."""
    layers = []
    for layer in summary.layers:
        flags = {"refitted": layer.refitted, "frozen": layer.frozen}
        annotation = ", ".join(name for name, is_set in flags.items() if is_set)
        units = _list_unit_origins(model, plan, layer.layer)
        name = _format_layer_name(model, layer.layer)
        layers.append(networks.LayerOrigins(name, units, annotation))
    games = [source.rpartition("@")[0] for source in summary.sources]
    source_names = games if len(set(games)) == len(games) else summary.sources
    title = f"{model.game} by {summary.strategy}: origin of each unit"
    return networks.draw_origins(layers, source_names, title, canvas)


def plot_tsne(
    model: Model,
    path: str | None,
    states: np.ndarray,
    example_count: int,
    seed: int,
    canvas: Canvas,
) -> Axes:
    """Plots a t-SNE embedding of the layer at `path`, or of the last hidden layer for None."""
    from sklearn.manifold import TSNE

    layer_name = "the last hidden layer" if path is None else _format_layer_name(model, path)
    features = model.features(states, path)
    if np.count_nonzero(np.ptp(features, axis=0)) < 2:
        raise InputError(
            f"Nothing to embed: fewer than 2 units of {layer_name} vary over these "
            f"{len(states):,} states."
        )
    perplexity = min(_MAX_PERPLEXITY, (len(states) - 1) / 3)
    points = TSNE(perplexity=perplexity, random_state=seed).fit_transform(features)
    values, value_label = _compute_state_values(model, states)
    frames = {}
    if model.card.frame_dtype == "uint8":  # Other observations are not images.
        ranks = (np.linspace(0.02, 0.98, example_count) * len(states)).astype(int)
        example_indices = np.argsort(values)[ranks].tolist()
        frames = {index: _get_last_frame(states[index]) for index in example_indices}
    title = f"{model.name}: t-SNE of {layer_name} on {len(states):,} states"
    return networks.draw_state_embedding(points, values, frames, value_label, title, canvas)


def _list_unit_origins(model: Model, plan: Plan, path: str) -> list[networks.UnitOrigin]:
    outputs = model.wiring.list_outputs(path)
    origins = plan.get_origins(model.wiring, path)
    # A distributional head has one output per atom; those of one unit share an entry.
    origins_by_unit = {
        (group, unit): origin for (group, unit, _), origin in zip(outputs, origins, strict=True)
    }
    return [
        networks.UnitOrigin(origin.source, origin.unit if origin.group else None)
        if origin
        else networks.UnitOrigin()
        for origin in origins_by_unit.values()
    ]


def _compute_state_values(model: Model, states: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the value that colors each state, and the label of that quantity."""
    head = model.card.network.head
    if head.kind == "policy" and not head.baseline:
        return softmax(model.q_values(states), axis=1).max(axis=1), "Highest action probability"
    return model.values(states), "State value"


def _get_kernel(model: Model, path: str) -> np.ndarray:
    return np.asarray(get_subtree(model.params, path)["kernel"])


def _format_layer_name(model: Model, path: str) -> str:
    return path.removeprefix("column_0/") if len(model.card.network.columns) == 1 else path


def _get_last_frame(state: np.ndarray) -> np.ndarray:
    """Returns the newest frame as an image: grayscale, RGB, or else the mean over channels."""
    frame = state[-1]
    return frame.mean(axis=-1) if frame.ndim == 3 and frame.shape[-1] != 3 else frame
