"""An experiment's sources. Each name is resolved once, and then means the stored weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxtransfer.errors import InputError, join_phrases
from jaxtransfer.experiments.request import ExperimentRequest, get_relative_name
from jaxtransfer.models.deserialization import read_model
from jaxtransfer.models.loading import load_sources
from jaxtransfer.models.model import Model
from jaxtransfer.storage.specs import SourceRecord, get_source_file


class SourceStore:
    """Resolves the request's sources, and loads them from their copies. It writes nothing.

    Args:
        request: Names the sources, and says where they are now.
        directory: The experiment's directory.
        stored: The models that each name stood for when it was first used.
        migrated_records: For format 1, the sources that runs have started from. It has no `stored`.

    Attributes:
        records: `stored`, and the names that are new in `request`.
        notices: One message for each name whose models have changed.
    """

    def __init__(
        self,
        request: ExperimentRequest,
        directory: Path,
        stored: Mapping[str, tuple[SourceRecord, ...]],
        migrated_records: Sequence[SourceRecord] = (),
    ) -> None:
        self.records = dict(stored)
        self.notices: list[str] = []
        self._request = request
        self._directory = directory
        self._models: dict[str, Model] = {}
        for name in request.spec.sources:
            self._resolve_name(
                name, [record for record in migrated_records if _includes_model(name, record.name)]
            )

    def add_model(self, model: Model) -> None:
        self._models[model.hash] = model

    def get_records(self, target: str) -> list[SourceRecord]:
        """Returns the sources for the game `target`. `zoo` excludes that game's own model."""
        return [
            record
            for name in self._request.spec.sources
            for record in self.records[name]
            if not (name == "zoo" and record.game == target)
        ]

    def load_model(self, name: str, model_hash: str) -> Model:
        if model_hash not in self._models:
            path = self._directory / get_source_file(model_hash)
            if not path.exists():
                raise InputError(
                    f"The source {name} has changed or is missing, and {self._directory} has no "
                    f"copy of its weights with hash={model_hash}. Restore that model, or use "
                    "another output directory."
                )
            self._models[model_hash] = read_model(path, name, self._request.torso)
        return self._models[model_hash].with_name(name)

    def serialize_new_copies(self) -> dict[str, bytes]:
        """Returns the files of the sources in use that the directory lacks, by relative path."""
        paths = {get_source_file(key): model for key, model in self._models.items()}
        return {
            path: model.to_bytes()
            for path, model in paths.items()
            if not (self._directory / path).exists()
        }

    def _resolve_name(self, name: str, migrated_records: Sequence[SourceRecord]) -> None:
        try:
            models = self._load_present_models(name)
        except InputError as error:
            if name not in self.records and not migrated_records:
                raise
            self.records.setdefault(name, tuple(migrated_records))
            cause = str(error).partition(". ")[0].removesuffix(".")
            self.notices.append(f"Continuing with the stored copy of the source {name}: {cause}.")
            return
        current_records = {
            model.name: SourceRecord(name=model.name, game=model.game, hash=model.hash)
            for model in models
        }
        if name not in self.records:
            by_name = current_records | {record.name: record for record in migrated_records}
            self.records[name] = tuple(by_name.values())
        used_hashes = {record.hash for record in self.records[name]}
        for model in models:
            if current_records[model.name].hash in used_hashes:
                self._models[current_records[model.name].hash] = model
        if changes := _describe_changes(self.records[name], current_records):
            self.notices.append(
                f"Continuing with the stored weights of the source {name}, although "
                f"{join_phrases(changes)}. To use the present ones, name another output directory."
            )

    def _load_present_models(self, name: str) -> list[Model]:
        request = self._request
        models = load_sources(
            request.sources[name], "", request.torso, excluded_directory=self._directory
        )
        return [
            model.with_name(get_relative_name(model.name, request.base_directory))
            for model in models
        ]


def _includes_model(name: str, model_name: str) -> bool:
    """Returns whether the source `name` is the model `model_name`, or a collection that has it."""
    return model_name == name or model_name.startswith((f"{name}/", f"{name}:"))


def _describe_changes(
    records: Sequence[SourceRecord], current_records: Mapping[str, SourceRecord]
) -> list[str]:
    changes = dict.fromkeys(current_records, "is new")
    for record in records:
        if record.name not in current_records:
            changes[record.name] = "is missing"
        elif current_records[record.name].hash != record.hash:
            changes[record.name] = "has changed"
        else:
            del changes[record.name]
    return [f"{name} {change}" for name, change in changes.items()]
