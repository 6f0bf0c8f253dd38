"""Runs a sweep on a new Ray instance. Start it only through `run_isolated_command`.

By default Ray contacts cloud metadata servers and a public address to discover its location. These
settings disable that, and a network namespace with only a loopback interface enforces it.
"""

import signal
import sys
from pathlib import Path

from tests.isolation import assert_network_is_isolated, can_isolate_network, run_isolated_module

__all__ = ["can_isolate_network", "run_isolated_command"]

_OFFLINE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_SAVE_ON_SIGTERM = """
import pathlib, signal, time
from jaxtransfer.executors.processes import serve_requests

def save_on_sigterm(directory):
    signal_numbers = []
    signal.signal(signal.SIGTERM, lambda number, _: signal_numbers.append(number))
    pathlib.Path(directory, "ready").touch()
    while not signal_numbers:
        time.sleep(0.01)
    time.sleep(0.5)
    pathlib.Path(directory, "saved").touch()

serve_requests(save_on_sigterm)
"""


def run_isolated_command(home, *arguments):
    """Runs `jaxtransfer ARGUMENTS` in the namespace, with `home` as the home directory."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return run_isolated_module(__name__, arguments, _OFFLINE_ENVIRONMENT | {"HOME": str(home)})


def _interrupt_task(directory):
    """Returns whether SIGTERM reaches a task's command, and the caller waits for it to save."""
    from jaxtransfer import Interrupted
    from jaxtransfer.executors.base import run_commands
    from jaxtransfer.executors.ray_cluster import RayExecutor

    def terminate_when_ready(_):
        if (directory / "ready").exists():
            signal.raise_signal(signal.SIGTERM)

    try:
        run_commands(
            [["python", "-c", _SAVE_ON_SIGTERM, str(directory)]],
            RayExecutor().make_workers(None, [0]),
            on_poll=terminate_when_ready,
        )
    except Interrupted:
        return (directory / "saved").exists()
    return False


def _main():
    assert_network_is_isolated()
    import ray

    from jaxtransfer import cli

    limits = {"num_cpus": 2, "num_gpus": 0, "_memory": 4 << 30, "object_store_memory": 80 << 20}
    ray.init(address="local", include_dashboard=False, log_to_driver=False, **limits)
    try:
        assert _interrupt_task(Path.home())
        return cli.run(sys.argv[1:])
    finally:
        ray.shutdown()


if __name__ == "__main__":
    sys.exit(_main())
