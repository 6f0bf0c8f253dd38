"""Measures the feature distance and the action distance from each source to a game."""

from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from jaxtransfer import selection
from jaxtransfer.config import Config, user_code
from jaxtransfer.config.transfer import ProbeConfig
from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.initialization.state_sampling import (
    TargetStates,
    sample_on_policy_states,
    sample_target_states,
)
from jaxtransfer.models.metadata import ModelMetadata
from jaxtransfer.models.model import Model
from jaxtransfer.networks import Torso
from jaxtransfer.runtime.phase_progress import PhaseProgress

type FeatureDistance = Callable[[np.ndarray, np.ndarray], float | None]
type ActionDistance = Callable[[Set[str], Set[str], Set[str]], float]


def measure_distances(
    config: Config,
    sources: Sequence[Model],
    target_states: TargetStates | None = None,
    torso: Torso | None = None,
) -> selection.Distances:
    """Returns both distances of each compatible source, and why the others are excluded."""
    target = ModelMetadata.from_config(config)
    states = sample_target_states(config, config.probe.states, target_states, torso)
    feature_distances: dict[Model, float] = {}
    excluded = {}
    progress = PhaseProgress(f"Measuring distances to {target.game}", len(sources), "sources")
    for index, source in enumerate(sources):
        progress.update(index)
        try:
            feature_distances[source] = _measure_features(source, config, states)
        except user_code.UserCodeError:
            raise
        except InputError as error:
            excluded[source.name] = str(error).removesuffix(".")
    if not feature_distances:
        reasons = join_phrases([f"{name}: {reason}" for name, reason in excluded.items()])
        raise InputError(f"No source is compatible with {target.game}. {reasons}.")

    target_actions = set(target.action_names)
    all_actions = target_actions.union(*(source.action_names for source in feature_distances))
    candidates = tuple(
        selection.Candidate(
            source.name,
            source.game,
            distance,
            _compute_action_distance(
                config.probe, set(source.action_names), target_actions, all_actions
            ),
        )
        for source, distance in feature_distances.items()
    )
    return selection.Distances(target.game, candidates, excluded, target_steps=len(states))


def check_user_distances(probe: ProbeConfig, source: Model) -> None:
    """Calls the user's distances, if any, on the actions of `source` and on random features."""
    actions = set(source.action_names)
    _compute_action_distance(probe, actions, actions, actions)
    if probe.feature_distance:
        spec = source.card.state_spec
        width = source.features(np.zeros((1, *spec.shape), spec.dtype), probe.layer).shape[-1]
        features = np.random.default_rng(0).random((2, probe.states, width), np.float32)
        _compute_feature_distance(probe, *features)


def _measure_features(source: Model, config: Config, target_states: np.ndarray) -> float:
    target = ModelMetadata.from_config(config)
    layer = config.probe.layer
    if source.card.state_spec != target.state_spec:
        raise InputError(
            f"it takes {source.card.state_description}, not {target.state_description}"
        )
    target_features = source.features(target_states, layer)
    source_states = sample_on_policy_states(source, config.probe.states, config.seed)
    source_features = source.features(source_states, layer)
    distance = _compute_feature_distance(config.probe, source_features, target_features)
    if distance is None or not np.isfinite(distance):
        if config.probe.feature_distance:
            name = user_code.get_name(config.probe.feature_distance)
            raise InputError(f"probe.feature_distance={name} returned {distance}")
        raise InputError(f"every unit of {layer or 'its last hidden layer'} is constant")
    return distance


def _compute_feature_distance(probe: ProbeConfig, *features: np.ndarray) -> float | None:
    if probe.feature_distance is None:
        return selection.feature_distance(*features)
    return _call_user_distance("probe.feature_distance", probe.feature_distance, features)


def _compute_action_distance(probe: ProbeConfig, *action_sets: Set[str]) -> float:
    if probe.action_distance is None:
        return selection.action_distance(*action_sets)
    key = "probe.action_distance"
    distance = _call_user_distance(key, probe.action_distance, action_sets)
    if distance is None or not np.isfinite(distance):
        problem = f"must return a finite number, but returned {distance}"
        raise user_code.UserCodeError.from_reference(key, probe.action_distance, problem)
    return distance


def _call_user_distance(key: str, reference: str, arguments: Sequence[Any]) -> float | None:
    with user_code.report_errors(key, reference):
        result = user_code.get_object(reference)(*arguments)
        if result is None:
            return None
        distance = np.asarray(result, np.float64)
    if distance.shape or distance < 0:
        actual = f"shape {list(distance.shape)}" if distance.shape else distance
        problem = f"must return one non-negative number, but returned {actual}"
        raise user_code.UserCodeError.from_reference(key, reference, problem)
    return float(distance)
