"""Studies that take seconds, and a fake executor that starts no process."""

import pkgutil
from types import SimpleNamespace

from jaxtransfer.executors.in_process import InProcessExecutor
from jaxtransfer.experiments import worker
from jaxtransfer.models.model import init_model
from jaxtransfer.storage import files
from tests import support

SMALL = {
    "steps": 400,
    "env.num_envs": 4,
    "eval.episodes": 0,
    "log.every_steps": 100,
    "network.head.hidden": 16,
    "replay.capacity": 2000,
    "replay.warmup_steps": 100,
    "replay.ratio": 2,
    "agent.batch_size": 8,
    "agent.target_period_steps": 50,
    "probe.states": 16,
    "devices": 1,
    "hardware.runs_per_process": 1,
}


def make_study(source=None, **changes):
    table = {"targets": ["CartPole"], "seeds": [0], "sources": [str(source)] if source else []}
    return table | SMALL | changes


def save_source(path, seed=7, game="CartPole"):
    init_model(support.make_tiny_config("fast", game, {"seed": seed})).with_card(steps=1).save(path)
    return path


def call_directly(function, *arguments, on_poll):
    return pkgutil.resolve_name(function)(*arguments)


class FakeWorkers:
    """Records each job. If `before(job)` returns a `CommandResult`, its batch ends with that."""

    def __init__(self, monkeypatch):
        self.jobs = []
        self.batch_sizes = []
        self.before = lambda job: None
        monkeypatch.setattr("jaxtransfer.experiments.runner.call_on_cpu", call_directly)
        monkeypatch.setattr("jaxtransfer.executors.local.PersistentWorker", lambda *_: self._start)

    def _start(self, command):
        request = worker.BATCH.validate_json(command[-1])
        self.batch_sizes.append(len(request.specs))
        for spec in request.specs:
            self.jobs.append(spec.summary())
            if result := self.before(self.jobs[-1]):
                return SimpleNamespace(poll=lambda: result)
        directory = files.as_path(command[-2])
        executor = InProcessExecutor(lambda _: worker.train_batch(directory, request), False)
        return executor.make_workers(1, [0])[0](command)
