"""Caches the distances of `rank`, so that ranking again with another alpha does not import JAX."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence

import platformdirs
import pydantic

from jaxtransfer.config import Config, games, tables
from jaxtransfer.config.code_identity import pin_config
from jaxtransfer.errors import RunError
from jaxtransfer.selection import Distances
from jaxtransfer.storage import files
from jaxtransfer.storage.locations import locate_models
from jaxtransfer.version import __version__


def measure_with_cache(config: Config, sources: Sequence[str]) -> Distances:
    """Returns the distances, from the cache if the config, the names and the files are the same."""
    config = pin_config(config)
    if config.game.startswith(games.GYMNASIUM_PREFIX) or config.probe.target:
        return _measure_sources(config, sources)  # The origin of its states may have changed.
    locations = [location for source in sources for location in locate_models(source, config.game)]
    file_hashes = sorted(
        (name, hashlib.sha256(path.read_bytes()).hexdigest()) for path, name in locations
    )
    settings = [config.game, config.seed, config.env.protocol.to_dict(), config.probe.to_dict()]
    settings.append(config.torso)
    key = tables.compute_digest([__version__, settings, file_hashes])
    cache_path = platformdirs.user_cache_path("jaxtransfer") / "distances" / f"{key}.json"
    with contextlib.suppress(OSError, pydantic.ValidationError):
        return pydantic.TypeAdapter(Distances).validate_json(cache_path.read_bytes())
    distances = _measure_sources(config, sources)
    with contextlib.suppress(RunError):  # A cache that cannot be written only costs time.
        files.write_json(cache_path, dataclasses.asdict(distances))
    return distances


def _measure_sources(config: Config, sources: Sequence[str]) -> Distances:
    from jaxtransfer.initialization.distances import measure_distances
    from jaxtransfer.models.loading import load_sources
    from jaxtransfer.models.torsos import get_torso

    torso = get_torso(config.torso)
    return measure_distances(config, load_sources(sources, config.game, torso), torso=torso)
