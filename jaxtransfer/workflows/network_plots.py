"""Plots of a model. Each function takes Matplotlib axes, or creates them, and returns them."""

import numpy as np
from matplotlib.axes import Axes

from jaxtransfer.config import Config
from jaxtransfer.config.transfer import MAX_STATES
from jaxtransfer.errors import InputError, check_range, require_extra
from jaxtransfer.initialization.state_sampling import (
    TargetStates,
    sample_on_policy_states,
    sample_target_states,
)
from jaxtransfer.initialization.unit_scoring import compute_mean_scores
from jaxtransfer.models.loading import Source, load_model
from jaxtransfer.models.model import Model
from jaxtransfer.plotting import models as model_plots
from jaxtransfer.plotting.style import Canvas
from jaxtransfer.surgery import Plan, entropy
from jaxtransfer.training.configuration import as_config
from jaxtransfer.wiring import INPUT

_MAX_EXAMPLES = 12


def sample_states(
    game: str | Config, count: int = 2_000, player: TargetStates | None = None
) -> np.ndarray:
    """Samples the states of `game` that `measure` and `graft` would use.

    Args:
        game: A name, or a config that also gives the protocol and the seed.
        count: The number of states.
        player: A model that selects the actions, or a recording; a random policy by default.

    Returns:
        An array `[count, stack, ...]`.
    """
    check_range("count", count, 1, MAX_STATES)
    return sample_target_states(as_config(game), count, player)


def plot_kernels(model: Source, *, layer: str | None = None, ax: Canvas = None) -> Axes:
    """Plots the weights of the first convolution: one column per kernel, one row per frame.

    Args:
        model: A model, a model file, a run or `zoo:GAME`.
        layer: The input convolution to plot, if the network has several columns.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes of the plot.
    """
    model = load_model(model)
    path = _find_convolution(model, layer)
    if model.wiring.layers[path].inputs[0].group != INPUT:
        raise InputError(f"layer={path!r} does not read the frames. Use plot_feature_maps for it.")
    return model_plots.plot_kernels(model, path, ax)


def plot_feature_maps(
    model: Source, state: np.ndarray | None = None, *, layer: str | None = None, ax: Canvas = None
) -> Axes:
    """Plots the feature maps of a convolution on one state, each with its entropy.

    Args:
        model: A model, a model file, a run or `zoo:GAME`.
        state: One state `[stack, ...]` of any game; one from the model's own policy by default.
        layer: The convolution, such as `conv_0`; the first by default.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes of the plot.
    """
    model = load_model(model)
    path = _find_convolution(model, layer)
    state = sample_on_policy_states(model, 400, seed=0)[-1] if state is None else np.asarray(state)
    expected_shape = model.card.state_spec.shape
    if state.shape != expected_shape:
        raise InputError(
            f"state has shape {list(state.shape)}. Pass one state of shape {list(expected_shape)}."
        )
    return model_plots.plot_feature_maps(model, path, state, ax)


def plot_entropy(
    model: Source,
    states: np.ndarray | None = None,
    *,
    layer: str | None = None,
    keep: float | None = None,
    ax: Canvas = None,
) -> Axes:
    """Plots the entropy by which a graft selects a layer's units, in descending order.

    Args:
        model: A model, a model file, a run or `zoo:GAME`.
        states: States of any game, as from `sample_states`; 2,000 from the model's own policy by
            default.
        layer: A hidden layer, such as `conv_0`; the first by default.
        keep: Highlights the units that a graft with this `keep` fraction would keep on `states`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes of the plot.
    """
    model = load_model(model)
    if keep is not None and not 0 < keep <= 1:
        raise InputError(f"keep={keep} must be above 0 and at most 1.")
    if not model.hidden_layers:
        raise InputError(f"{model.name} has no hidden layer outside its custom torso.")
    path = model.hidden_layers[0] if layer is None else model.find_hidden_layer(layer)
    if states is None:
        states = sample_on_policy_states(model, 2_000, seed=0)
    _validate_states(states, min_count=2)
    entropies = compute_mean_scores(model, states, lambda x, _: entropy(x), (path,))[path]
    return model_plots.plot_entropies(model, path, entropies, len(states), keep, ax)


def plot_origins(model: Source, *, ax: Canvas = None) -> Axes:
    """Plots the source of each unit of a graft, and in narrow layers its index in that source.

    Args:
        model: A model from `graft`, or one that was trained from it.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes of the plot.
    """
    model = load_model(model)
    if model.card.graft is None or model.card.plan is None:
        raise InputError(f"{model.name} was not made by a graft.")
    return model_plots.plot_origins(model, model.card.graft, Plan.from_json(model.card.plan), ax)


def plot_tsne(
    model: Source,
    states: np.ndarray | None = None,
    *,
    layer: str | None = None,
    examples: int = 6,
    seed: int = 0,
    ax: Canvas = None,
) -> Axes:
    """Plots a t-SNE embedding of a hidden layer, colored by state value, as in Mnih et al. 2015.

    Requires the extra `tsne`.

    Args:
        model: A model, a model file, a run or `zoo:GAME`.
        states: States of any game; every third of 6,000 from the model's own policy by default.
        layer: The hidden layer; the last by default.
        examples: The number of frames shown beside the embedding, at evenly spaced value ranks.
        seed: Seeds the state sampling and the embedding.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes of the plot.
    """
    with require_extra("tsne", "plot_tsne"):
        import sklearn.manifold  # noqa: F401

    model = load_model(model)
    check_range("examples", examples, 0, _MAX_EXAMPLES)
    check_range("seed", seed, 0, 2**31 - 1)
    path = None if layer is None else model.find_hidden_layer(layer)
    if states is None:
        states = sample_on_policy_states(model, 6_000, seed)[::3]
    _validate_states(states, min_count=4)
    return model_plots.plot_tsne(model, path, states, examples, seed, ax)


def _validate_states(states: np.ndarray, min_count: int) -> None:
    hint = "Pass a batch of states, such as the result of sample_states(GAME)."
    if not isinstance(states, np.ndarray):
        raise InputError(f"states has type {type(states).__name__}, not ndarray. {hint}")
    if states.ndim < 2:
        raise InputError(f"states has shape {list(states.shape)}. {hint}")
    check_range("len(states)", len(states), min_count, MAX_STATES)


def _find_convolution(model: Model, layer: str | None) -> str:
    """Returns the path of the convolution `layer`, or of the first convolution for None."""
    paths = model.hidden_layers if layer is None else [model.find_hidden_layer(layer)]
    for path in paths:
        if model_plots.is_convolution(model, path):
            return path
    if layer is None:
        raise InputError(f"{model.name} has no convolution to plot.")
    raise InputError(f"layer={layer!r} is not a convolution of {model.name}.")
