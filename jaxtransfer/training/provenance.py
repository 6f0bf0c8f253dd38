"""Describes the software and the hardware on which a run is trained."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from jaxtransfer.agents import ShardedAgent
from jaxtransfer.runtime import resources
from jaxtransfer.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "rlax", "orbax-checkpoint", "envpool", "numpy")
_PROJECT_ROOT = Path(__file__).parents[2]
_CPU_INFO_PATH = Path("/proc/cpuinfo")


def get_provenance(compiled: ShardedAgent) -> dict[str, Any]:
    """Returns the entry for a run's state.json. It holds no path and no host name."""
    hardware = {
        "device_kind": compiled.mesh.local_devices[0].device_kind,
        "device_count": compiled.mesh.size,
        "precision": "bfloat16" if compiled.options.bfloat16 else "float32",
        "cpu": _get_cpu_name(),
        "core_count": resources.count_usable_cores(),
    }
    return {
        "version": __version__,
        "commit": _get_commit(),
        "python": platform.python_version(),
        "libraries": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "hardware": hardware,
    }


@functools.cache
def _get_commit() -> str | None:
    """Returns the commit of a checkout, with `-dirty` if it has changes, or of a pip install."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError, KeyError, ImportError):
        if (_PROJECT_ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            process = subprocess.run(
                command, cwd=_PROJECT_ROOT, capture_output=True, text=True, check=True
            )
            return process.stdout.strip()
        direct_url = importlib.metadata.distribution("jaxtransfer").read_text("direct_url.json")
        return json.loads(direct_url or "{}")["vcs_info"]["commit_id"]
    return None


def _get_cpu_name() -> str:
    cpu_info = _CPU_INFO_PATH.read_text() if _CPU_INFO_PATH.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpu_info)
    return match[1] if match else platform.machine()
