"""Reproduces this installation for a worker: a wheel of the code, and pinned dependencies.

Both come from the installed package and its metadata, so neither needs a checkout or a network.
"""

import shutil
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder
from hatchling.metadata.spec import project_metadata_from_core_metadata
from packaging.requirements import Requirement
from packaging.version import Version

_PACKAGE_NAME = "jaxtransfer"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_NO_EXTRA = ""


def get_wheel_name() -> str:
    return f"{_PACKAGE_NAME}-{metadata.version(_PACKAGE_NAME)}-py3-none-any.whl"


def build_wheel() -> bytes:
    """Returns a wheel of the imported package, including edits to an editable installation."""
    config = {
        "project": _read_project_table(),
        "tool": {"hatch": {"build": {"packages": [_PACKAGE_NAME], "ignore-vcs": True}}},
    }
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(
            _PACKAGE_DIRECTORY,
            Path(root, _PACKAGE_NAME),
            ignore=shutil.ignore_patterns(".*", "__pycache__", "*.pyc"),
        )
        builder = WheelBuilder(root, config=config)
        [wheel_path] = builder.build(directory=str(Path(root, "dist")), versions=["standard"])
        return Path(wheel_path).read_bytes()


def list_constraints(extras: Iterable[str], requirements: Iterable[str]) -> list[str]:
    """Returns `name==version` for each installed package that a worker installs.

    Args:
        extras: The extras of this package.
        requirements: The names of other packages.
    """
    constraints: set[str] = set()
    visited: set[tuple[str, str]] = set()
    pending = [(_PACKAGE_NAME, extra) for extra in (_NO_EXTRA, *extras)]
    pending += [(name, _NO_EXTRA) for name in requirements]
    while pending:
        name, extra = pending.pop()
        if (name, extra) in visited:
            continue
        visited.add((name, extra))
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        # PyPI has no local versions, such as 2.10.0+cpu.
        constraints.add(f"{distribution.name}=={Version(distribution.version).public}")
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                pending += [(requirement.name, item) for item in (_NO_EXTRA, *requirement.extras)]
    return sorted(constraints)


def _read_project_table() -> dict[str, Any]:
    """Returns the `[project]` table of pyproject.toml, which pip does not install."""
    distribution = metadata.distribution(_PACKAGE_NAME)
    project = project_metadata_from_core_metadata(distribution.read_text("METADATA") or "")
    project.pop("license-files", None)  # They are outside the package directory.
    scripts = distribution.entry_points.select(group="console_scripts")
    project["scripts"] = {script.name: script.value for script in scripts}
    return project
