import contextlib
import json
from types import SimpleNamespace

import jaxtransfer as jt
from jaxtransfer.experiments import monitor
from jaxtransfer.experiments.status import ExperimentStatus, RunStatus
from jaxtransfer.storage import files
from jaxtransfer.storage.specs import ArmSpec, Layout
from jaxtransfer.workflows import watching


def test_total_bar_has_the_rate_and_time_left_of_all_runs(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr(monitor, "time", clock)
    arm = ArmSpec(key="arm", game="Pong", strategy="scratch", steps=1000)
    specs = [Layout.STUDY.make_run_spec(arm, seed) for seed in range(4)]
    statuses = [RunStatus(spec, tmp_path) for spec in specs[:3]]
    statuses.append(RunStatus(specs[3], tmp_path, "diverged", steps_done=100))
    bars = {}
    display = SimpleNamespace(
        update=lambda label, *_: None,
        remove_bar=lambda label: None,
        draw_bar=lambda label, steps, budget_steps, text: bars.update({label: text}),
    )
    seconds = 0
    experiment = monitor.ExperimentMonitor(ExperimentStatus(tmp_path, statuses), display)
    for seconds, steps in ((5, 0), (30, 0), (40, 250)):  # noqa: B007 (the clock reads it)
        for spec in specs[:2]:
            log = tmp_path / spec.directory / "metrics.jsonl"
            rows = [{"steps": 0}, {"steps": steps}][: 1 + bool(steps)]
            files.write_atomically(log, "".join(json.dumps(row) + "\n" for row in rows))
        experiment.update(specs[:2])
    assert bars == {"Total": "600 of 3,100 steps  50/s  0:00:50 left"}


def test_watch_follows_a_live_run_until_it_ends(pong_run, tmp_path, monkeypatch, capsys):
    files.copy_tree(pong_run.path, tmp_path / "run")
    jt.load_run(tmp_path / "run").update_record(state="running")
    monkeypatch.setattr(monitor, "_PERIOD_SECONDS", 0)
    with contextlib.ExitStack() as lock:
        lock.enter_context(files.lock_directory(tmp_path / "run"))
        monkeypatch.setattr(watching, "time", SimpleNamespace(sleep=lambda _: lock.close()))
        assert jt.status(tmp_path, watch=True).counts == {"interrupted": 1}
    messages = capsys.readouterr().err
    assert "run Pong scratch, seed 0" in messages
    assert "Total" in messages
