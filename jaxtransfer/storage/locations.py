"""Resolves a source (a file, a run, a directory, `zoo`, `zoo:Breakout`, `hf://`) to model files."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxtransfer.config import games
from jaxtransfer.errors import InputError
from jaxtransfer.storage import files, hub
from jaxtransfer.storage.manifests import find_layout
from jaxtransfer.storage.model_file import is_trained, read_model_metadata
from jaxtransfer.storage.run import MODEL, is_run
from jaxtransfer.storage.specs import EARLIER, SOURCES, STARTS

ZOO = Path(__file__).parents[1] / "zoo"

_ZOO_PREFIX = "zoo:"


class ModelLocation(NamedTuple):
    path: Path
    name: str


def list_zoo_games() -> list[str]:
    return sorted(file.stem for file in ZOO.glob("*.safetensors"))


def is_zoo_model(source: object) -> bool:
    return isinstance(source, str) and source.startswith(_ZOO_PREFIX)


def is_named_model(source: object) -> bool:
    """Returns whether `source` names a model in the zoo or on the Hub, and so is no path."""
    return is_zoo_model(source) or hub.is_hub_url(source)


def get_source_name(source: files.PathLike) -> str:
    """Returns the canonical spelling of a source's name. It opens nothing."""
    if is_zoo_model(source):
        return _ZOO_PREFIX + games.resolve_game(str(source).removeprefix(_ZOO_PREFIX))
    if hub.is_hub_url(source):
        return str(source)
    name = str(files.as_path(source))
    if name == "zoo" and source != "zoo":  # A directory of that name.
        return "./zoo"
    return name


def locate_model(source: files.PathLike) -> ModelLocation:
    """Returns the file of one model: `source` itself, a run's model, `zoo:GAME` or `hf://`."""
    if hub.is_hub_url(source):
        return ModelLocation(hub.download_file(str(source)), str(source))
    if is_zoo_model(source):
        name = get_source_name(source)
        game = name.removeprefix(_ZOO_PREFIX)
        if game not in list_zoo_games():
            available = ", ".join(list_zoo_games())
            raise InputError(f"The zoo has no model of {game}. It has {available}.")
        return ModelLocation(ZOO / f"{game}.safetensors", name)
    path = files.as_path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a model file, a run directory or zoo:GAME.")
    if not path.is_dir():
        return ModelLocation(path, str(path))
    if not is_run(path):
        raise InputError(f"{path} is a directory, but not a run. Name one model or run inside it.")
    if not (path / MODEL).exists():
        raise InputError(f"The run {path} has saved no model yet. Wait for its first checkpoint.")
    return ModelLocation(path / MODEL, str(path))


def locate_models(
    source: files.PathLike, target: str, excluded_directory: Path | None = None
) -> list[ModelLocation]:
    """Returns the files of one model, of a directory of models, or of the zoo.

    Args:
        source: A path, `zoo` or `zoo:GAME`.
        target: The game whose model `zoo` excludes.
        excluded_directory: The search of a directory does not enter this one.
    """
    if source == "zoo":
        return [locate_model(_ZOO_PREFIX + game) for game in list_zoo_games() if game != target]
    if is_named_model(source):
        return [locate_model(source)]
    path = files.as_path(source)
    if not path.is_dir() or is_run(path):
        return [locate_model(path)]
    visited = {excluded_directory.resolve()} if excluded_directory else set()
    if locations := list(_find_trained_models(path, visited)):
        return locations
    raise InputError(
        f"The directory {path} contains no trained model. "
        "To use initial weights as a source, name their file."
    )


def _find_trained_models(path: Path, visited: set[Path]) -> Iterator[ModelLocation]:
    if path.resolve() in visited:  # A symbolic link may lead back to an ancestor.
        return
    visited.add(path.resolve())
    if is_run(path):
        if (path / MODEL).exists():
            yield locate_model(path)
    elif path.is_dir():
        skipped_names = (SOURCES, STARTS, EARLIER) if find_layout(path) else ()
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name not in skipped_names:
                yield from _find_trained_models(child, visited)
    elif path.suffix == ".safetensors":
        metadata = read_model_metadata(path)
        if metadata is None or is_trained(metadata):  # Loading a damaged file gives the cause.
            yield locate_model(path)
