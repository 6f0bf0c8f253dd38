"""The config of a study: the keys of a run config, and the axes of the grid of runs."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from jaxtransfer.config import games, suites, tables
from jaxtransfer.config.base import BaseConfig, Count, PositiveCount, check_condition
from jaxtransfer.config.run import Config
from jaxtransfer.errors import InputError, make_unknown_name_error

_AXIS_BY_RUN_KEY = {"game": "targets", "seed": "seeds", "graft.strategy": "strategies"}
"""The run keys that a study sets itself, each with the study key that lists its values."""

_STUDY_KEYS = ("targets", "sources", "same_game", "alphas", "every_source", "strategies", "seeds")
"""The top-level keys of a study file that are neither tables nor keys of a run config."""


def _to_list(value: Any) -> list[Any]:
    """Converts a sequence to a list, and wraps any other value in one."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _drop_duplicates(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


Game = Annotated[str, AfterValidator(games.resolve_game)]
Games = Annotated[
    tuple[Game, ...],
    BeforeValidator(lambda names: suites.expand_suites(_to_list(names))),
    AfterValidator(_drop_duplicates),
]
Names = Annotated[tuple[str, ...], BeforeValidator(_to_list), AfterValidator(_drop_duplicates)]
Seed = Annotated[Count, Field(lt=2**31)]


class TrainedSourcesConfig(BaseConfig):
    games: Games
    """One source is trained on each. A target does not use the source of its own game."""
    steps: PositiveCount
    """The budget of each source, in agent steps."""
    settings: tables.Table = {}  # noqa: RUF012 (pydantic copies it)
    """Overrides of the study's fixed settings, by dotted key."""


class StudyConfig(BaseConfig):
    targets: Games
    """The target games, or suites of them."""
    sources: Names = ()
    """Models, runs, directories of either, `zoo:GAME` or `zoo`."""
    same_game: StrictBool = True
    """Whether a target may use a source that has trained on the same game."""
    train_sources: TrainedSourcesConfig | None = None
    alphas: Annotated[tuple[Any, ...], BeforeValidator(_to_list)] = ("actions",)
    """Numbers, `actions`, `features` or ranges."""
    every_source: StrictBool = False
    """Also transfer from each single source, even if no alpha selects it."""
    strategies: Names = ("finetune",)
    seeds: Annotated[tuple[Seed, ...], AfterValidator(_drop_duplicates)] = (0, 1, 2)
    grid: dict[str, Annotated[list[Any], BeforeValidator(_to_list)]] = {}  # noqa: RUF012
    """The values of each swept setting, by dotted key."""
    settings: tables.Table = {}  # noqa: RUF012
    """The fixed settings, by dotted key. A study file gives them as a run's config file does."""

    @classmethod
    def from_dict(cls, table: Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Self:
        """Parses the contents of a study file.

        Args:
            table: The nested contents of the file.
            changes: Overrides by dotted key. They are fixed, even if the grid has the same key.

        Raises:
            InputError: If a key is unknown or misplaced, or a value is invalid.
        """
        overrides = tables.flatten_table(changes or {})
        settings = {
            key: value
            for key, value in tables.flatten_table(table).items()
            if key.removeprefix("grid.") not in overrides
        } | overrides
        grid = _pop_section(settings, "grid")
        source_settings = _pop_section(settings, "train_sources")
        fields = _pop_keys(settings, _STUDY_KEYS)
        for key in settings:
            _check_run_key(key, "", _STUDY_KEYS)
        for key in grid:
            _check_run_key(key, "grid.", _STUDY_KEYS)
        conflicts = grid.keys() & settings.keys()
        if conflicts:
            raise InputError(f"{min(conflicts)} is both fixed and in the grid. Remove one of them.")
        if source_settings:
            source_fields = _pop_keys(source_settings, ("games", "steps"))
            for key in source_settings.keys() - {"seed"}:
                _check_run_key(key, "train_sources.", ("games",))
            fields["train_sources"] = source_fields | {"settings": source_settings}
        protocol = suites.get_protocol(_to_list(fields.get("targets")))
        defaults = {key: value for key, value in protocol.items() if key not in grid}
        return cls.parse(fields | {"grid": grid, "settings": defaults | settings})

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        transfer_keys = self.model_fields_set & {"alphas", "strategies", "every_source"}
        if transfer_keys and self.strategies != ("scratch",):
            check_condition(
                self.sources or self.train_sources,
                f'{min(transfer_keys)} needs sources, such as sources = ["zoo"]',
            )
        return self

    @field_validator("seeds", mode="before")
    @classmethod
    def _reject_scalar_seeds(cls, seeds: Any) -> Any:
        check_condition(_to_list(seeds) != [seeds], "must list the seeds, such as [0, 1, 2]")
        return seeds

    @field_validator("targets", "alphas", "seeds")
    @classmethod
    def _reject_empty_axis(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        check_condition(values, "must not be empty")
        return values

    @field_validator("grid")
    @classmethod
    def _parse_grid(cls, grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Rejects empty lists, and converts "none" within a list to None."""
        for key, values in grid.items():
            check_condition(values, f"{key}=[] must not be empty")
        return {
            key: [None if value == tables.TOML_NULL else value for value in values]
            for key, values in grid.items()
        }


def _pop_keys(values: tables.Table, keys: tuple[str, ...]) -> tables.Table:
    return {key: values.pop(key) for key in keys if key in values}


def _pop_section(values: tables.Table, name: str) -> tables.Table:
    """Removes the keys under `name` from the flat `values`, and returns them without the prefix."""
    value = values.pop(name, None)
    if value:
        raise InputError(f"{name}={value!r} must be a table, under the header [{name}].")
    keys = [key for key in values if key.startswith(f"{name}.")]
    return {key.removeprefix(f"{name}."): values.pop(key) for key in keys}


def _check_run_key(key: str, prefix: str, sibling_keys: tuple[str, ...]) -> None:
    """Rejects the keys that `Config` would accept wrongly, or reject with a misleading message.

    Args:
        key: A dotted key of a run config.
        prefix: The table of the study file that holds `key`, with a trailing dot, or "".
        sibling_keys: Other valid keys, to suggest for a misspelled `key`.
    """
    if key in _AXIS_BY_RUN_KEY:
        raise InputError(
            f"A study cannot set {prefix}{key}. "
            f"List its `{_AXIS_BY_RUN_KEY[key]}` at the top level."
        )
    parent, _, name = (prefix + key).rpartition(".")
    if parent and name in _STUDY_KEYS:
        raise InputError(f"{name} is under [{parent}]. Move it above all tables.")
    section = key.partition(".")[0]
    if section not in Config.model_fields:
        run_keys = Config.model_fields.keys() - _AXIS_BY_RUN_KEY.keys()
        valid_keys = [*sibling_keys, "grid", "train_sources", *run_keys]
        hint = "`jaxtransfer inspect PRESET` lists the run keys, which a study file also accepts."
        raise make_unknown_name_error("key", section, valid_keys, hint)
