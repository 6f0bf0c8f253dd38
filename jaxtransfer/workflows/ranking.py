"""Measures the distances from sources to a game."""

from collections.abc import Iterable

from jaxtransfer import selection
from jaxtransfer.config import Config
from jaxtransfer.config.code_identity import pin_config
from jaxtransfer.config.user_code import map_keywords
from jaxtransfer.initialization.distances import ActionDistance, FeatureDistance, measure_distances
from jaxtransfer.initialization.state_sampling import TargetStates
from jaxtransfer.models.loading import Source, load_sources
from jaxtransfer.models.torsos import get_torso
from jaxtransfer.networks import Torso
from jaxtransfer.training.configuration import as_config


def measure(
    game: str | Config,
    sources: Source | Iterable[Source],
    *,
    states: int | None = None,
    layer: str | None = None,
    target_states: TargetStates | None = None,
    feature_distance: FeatureDistance | str | None = None,
    action_distance: ActionDistance | str | None = None,
    torso: Torso | str | None = None,
) -> selection.Distances:
    """Measures the feature distance and the action distance from each source to `game`.

    Args:
        game: The target, or a config that also gives the protocol, the seed and the `probe` keys.
        sources: Models, model files, runs, directories of those, `zoo:GAME` or `zoo`.
        states: The number of states of each game; 2,000 by default. The target's are the same
            for every source, and each source's come from its own policy.
        layer: The hidden layer to compare, such as `dense_2`; the last by default.
        target_states: A model that acts in the target, or recorded states or consecutive frames, as
            an array or a .npy file; random play by default.
        feature_distance: Maps a source's features on its own game and on the target's to a
            distance, or None to exclude the source.
        action_distance: Maps the source's, the target's and all action names to a distance.
        torso: The Flax module of sources that have a custom torso.

    Returns:
        The distances, which `rank` orders for any alpha without measuring again.
    """
    overrides = {"probe.states": states, "probe.layer": layer}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    overrides |= map_keywords(
        feature_distance=feature_distance, action_distance=action_distance, torso=torso
    )
    config = pin_config(as_config(game).replace(overrides))
    module = get_torso(config.torso)
    models = load_sources(sources, config.game, module)
    return measure_distances(config, models, target_states, module)
