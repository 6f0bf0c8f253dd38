import signal
import sys

import pytest

from jaxtransfer import Interrupted
from jaxtransfer.executors.base import run_commands
from jaxtransfer.executors.local import LocalExecutor
from jaxtransfer.runtime import resources
from jaxtransfer.runtime.accelerators import Accelerators


def run_scripts(scripts, worker_count, on_poll=lambda _: None):
    workers = LocalExecutor(Accelerators("cpu")).make_workers(worker_count, [0] * len(scripts))
    server = "from jaxtransfer.executors.processes import serve_requests; serve_requests(exec)"
    commands = [[sys.executable, "-uc", server, script] for script in scripts]
    return run_commands(commands, workers, on_poll)


def test_run_commands_continues_after_failure():
    results = run_scripts(["exit('no')", "print('yes')"], worker_count=1)
    assert results == [(1, "no\n"), (0, "yes\n")]


def test_worker_keeps_its_process_between_commands():
    script = "import os; print(os.getpid())"
    first, second, _, third = run_scripts([script, script, "exit(3)", script], worker_count=1)
    assert first == second != third
    assert third.status == 0


@pytest.mark.skipif(
    sys.platform != "linux" or len(resources.get_usable_cores()) < 2, reason="Needs two cores."
)
def test_workers_partition_cores():
    script = "import os, time; time.sleep(0.2); print(*os.sched_getaffinity(0))"
    results = run_scripts([script] * 2, worker_count=2)
    cores = [int(core) for result in results for core in result.output.split()]
    assert sorted(cores) == resources.get_usable_cores()


def test_sigterm_stops_running_commands_and_skips_pending_ones(tmp_path):
    ready_path = tmp_path / "ready"
    saved_path = tmp_path / "saved"
    pending_path = tmp_path / "pending"
    running_script = (
        "import os, signal, time\n"
        f"signal.signal(signal.SIGTERM, lambda *_: open({str(saved_path)!r}, 'w'))\n"
        f"open({str(ready_path)!r}, 'w')\n"
        f"while not os.path.exists({str(saved_path)!r}): time.sleep(0.01)"
    )
    pending_script = f"open({str(pending_path)!r}, 'w')"

    def terminate_when_ready(_):
        if ready_path.exists():
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        run_scripts([running_script, pending_script], worker_count=1, on_poll=terminate_when_ready)
    assert saved_path.exists()
    assert not pending_path.exists()
