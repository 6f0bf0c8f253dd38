"""Runs a script in a network namespace that has only a loopback interface."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

_ISOLATION_PREFIX = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
_INHERITED_PREFIXES = ("PATH", "PYTHONPATH", "JAX_", "XLA_")


def can_isolate_network():
    """Returns whether this machine can create the network namespace."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*_ISOLATION_PREFIX, "true"], capture_output=True).returncode == 0


def run_isolated_module(module_name, arguments, environment):
    """Runs `python -m module_name` in the namespace, without the user's credentials or proxies."""
    inherited = {
        name: value for name, value in os.environ.items() if name.startswith(_INHERITED_PREFIXES)
    }
    return subprocess.run(
        [*_ISOLATION_PREFIX, sys.executable, "-m", module_name, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )


def assert_network_is_isolated():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "The network is not isolated."
