"""Named algorithm configs. Each is a TOML file of overrides of the preset that it extends."""

import tomllib
from importlib import resources

from jaxtransfer.config import tables
from jaxtransfer.errors import make_unknown_name_error

DEFAULT_PRESET = "fast"

_DIRECTORY = resources.files(__name__)
_SMALL_TASKS_SECTION = "small_tasks"
_BUILTIN_TASKS_SECTION = "builtin_tasks"


def list_presets() -> list[str]:
    """Returns the names of all presets, sorted."""
    file_names = (file.name for file in _DIRECTORY.iterdir())
    return sorted(name.removesuffix(".toml") for name in file_names if name.endswith(".toml"))


def load_preset(name: str, pixels: bool = True, is_builtin_task: bool = False) -> tables.Table:
    """Loads a preset.

    Args:
        name: One of `list_presets()`, in any case.
        pixels: If false, applies the overrides for small tasks: an MLP and short schedules.
        is_builtin_task: If true, also applies the preset's own tuning for EnvPool's small tasks.

    Returns:
        The unvalidated nested settings, without a game.
    """
    name = name.strip().lower()
    settings: tables.Table = _read_with_parents(name) | {"preset": name}
    small_task_overrides = settings.pop(_SMALL_TASKS_SECTION)
    builtin_task_overrides = settings.pop(_BUILTIN_TASKS_SECTION, {})
    if not pixels:
        settings = tables.apply_overrides(settings, small_task_overrides)
    if is_builtin_task:
        settings = tables.apply_overrides(settings, builtin_task_overrides)
    return settings


def _read_with_parents(name: str) -> tables.Table:
    if name not in list_presets():
        raise make_unknown_name_error("preset", name, list_presets())
    table = tomllib.loads(_DIRECTORY.joinpath(f"{name}.toml").read_text())
    parent = table.pop("preset", None)
    if not parent:
        return table
    inherited = _read_with_parents(parent)
    inherited.pop(_BUILTIN_TASKS_SECTION, None)  # It was tuned for the parent's algorithm.
    return tables.apply_overrides(inherited, table)
