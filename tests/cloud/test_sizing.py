"""A job's use of its slice, as `launch --dry-run` reports or rejects it."""

import re

import pytest

from jaxtransfer import InputError, cli
from jaxtransfer.cloud import sizing
from jaxtransfer.config import tables
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.executors.local import LocalExecutor
from jaxtransfer.runtime import accelerators, resources
from jaxtransfer.workflows import launching

RAINBOW = {"game": "Pong", "preset": "rainbow", "steps": 10_000_000}
DER = {"game": "Pong", "preset": "der"}
RAINBOW_REPLAY_BYTES = 1_000_000 * 84 * 84


def plan_launch(harness, **overrides):
    harness.write_launch_file(**overrides)
    return launching.plan_launch(harness.launch_path)


def plan_study(harness, run_count, settings=None, **overrides):
    study = {"targets": ["CartPole"], "seeds": list(range(run_count)), "steps": 1000}
    (harness.directory / "study.toml").write_text(tables.dump_toml(study | (settings or {})))
    return plan_launch(harness, study="study.toml", **overrides)


@pytest.mark.parametrize(
    ("accelerator", "chips_used", "chips_idle", "threads", "replay_shards"),
    [
        ("v5e-1", 1, 0, 16, 1),
        ("v6e-8", 8, 0, 16, 8),
        ("v6e-32", 16, 16, 2, 16),  # 16 environments on eight hosts.
        ("tpu7x-8", 4, 0, 16, 4),  # Eight devices, two on each chip.
    ],
)
def test_plan_describes_run(harness, accelerator, chips_used, chips_idle, threads, replay_shards):
    plan = plan_launch(harness, accelerator=accelerator, train=RAINBOW, max_hours=2.5)
    assert (plan["runs"], plan["steps"], plan["runs_per_chip"]) == (1, 10_000_000, 1)
    assert (plan["chips_used"], plan["chips_idle"]) == (chips_used, chips_idle)
    assert plan["emulator_threads"] == threads
    assert plan["max_chip_hours"] == 2.5 * (chips_used + chips_idle)
    # The rest is the network, its target and its optimizer, and the buffer's other fields.
    assert 0 < plan["chip_memory_bytes"] - RAINBOW_REPLAY_BYTES / replay_shards < 400e6


@pytest.mark.parametrize(
    ("accelerator", "train", "cause", "suggestion"),
    [
        ("v6e-256", RAINBOW, "The 64 hosts must divide env.num_envs=16", "v6e-16"),
        ("v6e-8", DER, "uses 1 of the 8 chips", "v6e-1"),
        ("v4-8", DER, "uses 1 of the 4 chips", "v6e-1"),
        ("v5e-4", RAINBOW | {"devices": 8}, "devices=8, but JAX finds only 4", "v5litepod-8"),
        ("v6e-16", RAINBOW | {"hardware.groups": 2}, "groups=2 requires an even", "v6e-8"),
        (
            "v5e-1",
            RAINBOW | {"replay.capacity": 3_000_000},
            r"needs 21\.\d GB on each v5litepod-1 device, and 17.2 GB is free",
            "v5litepod-16",
        ),
    ],
)
def test_launch_rejects_run_that_does_not_fit(harness, accelerator, train, cause, suggestion):
    harness.write_launch_file(accelerator=accelerator, train=train)
    for options in (["--dry-run"], []):
        error = harness.run_failing_launch(*options, expected_status=2)
        assert re.search(f'{cause}.* The job fits accelerator="{suggestion}".$', error)
    assert harness.cloud.calls == []


def test_allow_idle_chips_accepts_only_jobs_that_can_run(harness):
    plan = plan_launch(harness, accelerator="v6e-8", train=DER, allow_idle_chips=True)
    assert (plan["chips_used"], plan["chips_idle"], plan["max_chip_hours"]) == (1, 7, 8 * 24)
    with pytest.raises(InputError, match="64 hosts must divide"):
        plan_launch(harness, accelerator="v6e-256", train=RAINBOW, allow_idle_chips=True)


def test_plan_rejects_study_with_too_few_runs(harness):
    with pytest.raises(InputError, match=r'uses 10 of the 64 chips.*accelerator="v5litepod-16"'):
        plan_study(harness, 10, accelerator="v5e-64")


@pytest.mark.parametrize(
    ("accelerator", "run_count", "settings", "expected"),
    [  # The chips used, the runs on each, and a host's threads.
        ("v5e-4", 3, {}, (3, 1, 3 * 8)),
        ("v5e-4", 12, {}, (4, 3, 4 * 3 * 8)),
        ("v5e-16", 10, {}, (10, 1, 3 * 8)),
        ("v5e-1", 48, {}, (1, 24, 24)),  # One run for each of the 24 cores.
        ("v5e-4", 12, {"hardware.runs_per_process": 2}, (4, 2, 4 * 2 * 8)),
        ("v5e-8", 3, {"devices": 2}, (6, 1, 3 * 8)),
        ("v5e-8", 3, {"devices": 8}, (8, 3, 3 * 8)),  # More devices than this process has.
    ],
)
def test_plan_describes_study(harness, accelerator, run_count, settings, expected):
    plan = plan_study(harness, run_count, settings | {"env.num_envs": 8}, accelerator=accelerator)
    assert (plan["runs"], plan["steps"]) == (run_count, run_count * 1000)
    assert (plan["chips_used"], plan["runs_per_chip"], plan["emulator_threads"]) == expected


def test_plan_limits_stacked_runs_to_chip_memory(harness):
    settings = {"targets": ["Pong"], "preset": "dqn", "steps": 1e7, "replay.capacity": 500_000}
    plan = plan_study(harness, 6, settings, accelerator="v5e-1")
    # A chip holds four buffers of 3.6 GB, of which one is the copy that a checkpoint takes.
    assert plan["runs_per_chip"] == 3
    assert 4 * 3.5e9 < plan["chip_memory_bytes"] < plan["chip_capacity_bytes"] == 16 << 30
    with pytest.raises(InputError, match=r"6 runs need 25\.\d GB"):
        plan_study(harness, 6, settings | {"hardware.runs_per_process": 6}, accelerator="v5e-1")


def test_plan_rejects_study_whose_runs_exceed_a_host(harness):
    with pytest.raises(InputError, match="needs 4 devices, but this machine's tpu device count"):
        plan_study(harness, 2, {"devices": 4}, accelerator="v5e-1")


@pytest.mark.parametrize("command_count", [1, 3, 50])
@pytest.mark.parametrize("chips_per_worker", [1, 2, 8])
def test_slice_capacity_equals_local_executors(
    harness, monkeypatch, command_count, chips_per_worker
):
    harness.write_launch_file(accelerator="v6e-8")
    core_count = LaunchConfig.from_file(harness.launch_path).cores_per_host
    monkeypatch.setattr(resources, "count_usable_cores", lambda: core_count)
    monkeypatch.setattr(resources, "get_free_memory_bytes", lambda: 1 << 40)
    chips = accelerators.Accelerators(accelerators.TPU, tuple("01234567"))
    expected = LocalExecutor(chips, chips_per_worker).get_capacity(None, [1] * command_count)
    executor = sizing._SliceExecutor(8 // chips_per_worker, core_count)
    assert executor.get_capacity(None, [1] * command_count) == expected


def test_dry_run_text_ends_with_enforcement(harness, capsys):
    assert cli.run(["launch", str(harness.launch_path), "--dry-run"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"chips used +4\nchips idle +0\n(.*\n)*max chip hours +96\n", text)
    assert text.splitlines()[-1].startswith("Google Cloud cannot enforce max_hours=24")
