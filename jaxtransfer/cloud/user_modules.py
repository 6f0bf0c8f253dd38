"""Collects the Python modules that a job names, and those that they import, for the workers.

A package from an index becomes a requirement. Any other module or package is copied.
"""

import ast
import importlib.machinery
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from jaxtransfer.cloud.bundle import MODULE_DIRECTORY
from jaxtransfer.errors import InputError
from jaxtransfer.storage import files

_MAX_BYTES = 100_000_000
_IMPORT_SCRIPT = "import importlib, sys; list(map(importlib.import_module, sys.argv[1:]))"


class UserModules(NamedTuple):
    inputs: dict[str, bytes]
    """File contents, by path in the bundle."""
    requirements: list[str]


def collect_modules(module_names: Collection[str], directory: Path) -> UserModules:
    """Returns what a worker needs to import `module_names`.

    Args:
        module_names: Absolute, dotted names.
        directory: Searched before the working directory and `sys.path`.

    Raises:
        InputError: A module cannot be copied, or the copies do not import.
    """
    if not module_names:
        return UserModules({}, [])
    search_path = [str(directory), str(Path.cwd()), *sys.path]
    distributions = metadata.packages_distributions()
    contents: dict[str, bytes] = {}
    requirements: set[str] = set()
    visited = {"jaxtransfer", "__main__", *sys.stdlib_module_names}
    pending = list(module_names)
    for name in module_names:  # An installed module may import a package that it does not require.
        if path := getattr(sys.modules.get(name), "__file__", None):
            pending += _list_imports(Path(path).read_bytes())
    while pending:
        name = pending.pop().partition(".")[0]
        if name in visited:
            continue
        visited.add(name)
        spec = importlib.machinery.PathFinder.find_spec(name, search_path)
        spec = spec or importlib.util.find_spec(name)
        if spec is None:  # The import may be optional.
            continue
        paths = list(map(Path, spec.submodule_search_locations or [str(spec.origin)]))
        if names := _list_index_distributions(paths[0], distributions.get(name, ())):
            requirements.update(names)
            continue
        for relative_path, content in _read_module_files(name, paths):
            contents[relative_path] = content
            if relative_path.endswith(".py"):
                pending += _list_imports(content)
    _check_imports(module_names, contents)
    inputs = {f"{MODULE_DIRECTORY}/{path}": content for path, content in contents.items()}
    return UserModules(inputs, sorted(requirements))


def _list_index_distributions(module_path: Path, names: Sequence[str]) -> list[str]:
    """Returns those of the distributions `names` that an index has installed at `module_path`."""
    return [
        distribution.name
        for distribution in map(metadata.distribution, names)
        if distribution.read_text("INSTALLER")
        and distribution.read_text("direct_url.json") is None
        and Path(str(distribution.locate_file(""))) == module_path.parent
    ]


def _read_module_files(name: str, paths: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    """Yields a module's file or all of a package's files, by path relative to `sys.path`."""
    total_bytes = 0
    for root in paths:
        for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
            parts = path.relative_to(root).parts
            if not path.is_file() or any(part.startswith((".", "__pycache__")) for part in parts):
                continue
            if path.suffix == ".so":
                raise InputError(
                    f"Cannot copy the module {name} to the workers: {path} is compiled. "
                    "Install it from a package index."
                )
            total_bytes += path.stat().st_size
            if total_bytes > _MAX_BYTES:
                raise InputError(
                    f"Cannot copy the module {name} to the workers: {root} is over "
                    f"{_MAX_BYTES // 10**6} MB. Move its data elsewhere."
                )
            yield "/".join([name, *parts]) if parts else root.name, path.read_bytes()


def _list_imports(source: bytes) -> list[str]:
    """Returns the absolute imports, including those inside functions."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # `_check_imports` reports it, if the file is imported.
        return []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imports_from = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return names + [node.module for node in imports_from if node.module and not node.level]


def _check_imports(module_names: Collection[str], contents: dict[str, bytes]) -> None:
    """Imports the copies in a new process, which reveals any other local file that they need."""
    with tempfile.TemporaryDirectory() as directory:
        for relative_path, content in contents.items():
            files.write_atomically(Path(directory, relative_path), content)
        command = [sys.executable, "-E", "-c", _IMPORT_SCRIPT, *module_names]
        result = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"The workers could not import {', '.join(sorted(module_names))}: {cause}. They get "
            "the modules that `import` statements name, and the files inside their packages."
        )
