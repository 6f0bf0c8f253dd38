import json

import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.training import throughput
from jaxtransfer.workflows import benchmarking
from tests.support import make_tiny_config


def test_bench_command_runs_the_real_loop_and_writes_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    overrides = ["--set=devices=1", "--set=hardware.groups=2", "--set=hardware.precision=bfloat16"]
    command = [
        "bench",
        "CartPole",
        "--preset=dqn",
        "--seconds=0.1",
        "--json",
        "--set=replay.ratio=8",
    ]
    assert cli.run([*command, *overrides]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["groups"], summary["precision"]) == (2, "bfloat16")
    min_rate, max_rate = summary["ranges"]["training"]
    assert 0 < min_rate <= summary["steps_per_second"] <= max_rate
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("preset", "changes", "samples_per_second"),
    [("dqn", {"replay.ratio": 8}, 960), ("pqn", {"rollout.epochs": 3}, 360)],
)
def test_bench_summarizes_scripted_rates(preset, changes, samples_per_second, monkeypatch):
    """A step takes 1/300 s to emulate and 1/600 s to learn, so a CPU's ceiling is 200 steps/s."""
    emulator_rates = iter([900, 300, 150])

    def make_loop(compiled, state, env):
        is_learner_only = isinstance(env, throughput.ConstantEnv)
        rates = [700, 200, 600] if is_learner_only else [100, 310, 120]
        return rates, state

    # In place of a generator, each loop is the result of its own measurement.
    monkeypatch.setattr(benchmarking, "run_training_loop", make_loop)
    monkeypatch.setattr(throughput, "measure_loop_rates", lambda loop, *_: loop)
    monkeypatch.setattr(throughput, "wait_for_update", lambda loop: None)
    monkeypatch.setattr(throughput, "measure_emulator_rate", lambda *_: next(emulator_rates))
    expected = {
        "steps_per_second": 120,
        "samples_per_second": samples_per_second,
        "bare_emulators": 300,
        "bare_learner": 600,
        "ranges": {"training": [100, 310], "emulators": [150, 900], "learner": [200, 700]},
        "limit": "emulators",
        "share_of_ceiling": 0.6,
    }
    summary = jt.bench(make_tiny_config(preset, changes=changes))
    assert {key: summary[key] for key in expected} == expected


def test_summarize_rates_bounds_an_accelerator_by_the_slower_side():
    summary = benchmarking.summarize_rates(
        training_rates=[12.3456],
        emulator_rates=[123_456.7],
        learner_rates=[50],
        samples_per_step=2,
        platform="gpu",
    )
    assert (summary["limit"], summary["share_of_ceiling"]) == ("learner", 0.25)
    assert (summary["steps_per_second"], summary["bare_emulators"]) == (12.35, 123_457)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), 1e9])
def test_bench_rejects_invalid_duration(seconds):
    with pytest.raises(jt.InputError, match=f"seconds={seconds} must be"):
        jt.bench(seconds=seconds)
