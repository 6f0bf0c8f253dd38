"""One run on two real processes, over loopback. Cluster detection only uses a stub."""

import functools
import json
import pickle
import signal

import jax
import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.agents.sharding import get_local_shard
from jaxtransfer.storage.checkpoints import CheckpointStore
from jaxtransfer.training import distributed
from jaxtransfer.training.checkpointer import Checkpointer
from tests import processes
from tests.support import assert_trees_equal, make_tiny_config
from tests.training.invariants import (
    CONFIG,
    LONG_CONFIG,
    assert_run_is_consistent,
    get_logged_steps,
    train_to_completion,
)

ALL_DEVICES_CONFIG = CONFIG.replace(devices=0)


def make_host_flags(address, index):
    return f"--coordinator={address}", "--hosts=2", f"--host-index={index}", "--json"


def start_two_hosts(config, output_directory, *arguments, second_host_arguments=(), **options):
    """Starts two processes. Only the second gets `second_host_arguments`."""
    address = processes.find_free_loopback_address()
    return [
        processes.start_training(
            config,
            output_directory,
            *make_host_flags(address, index),
            *arguments,
            *extra_arguments,
            **options,
        )
        for index, extra_arguments in enumerate([(), second_host_arguments])
    ]


def _install_state_dumps(directory):
    """Makes each host dump its local state before every save and after a restore."""
    save = Checkpointer.save
    restore = Checkpointer.restore

    def dump_state(event, state):
        sharded_arrays = (
            state.ring.entries,
            state.priorities.tree.get_priorities(state.ring.capacity),
        )
        local_shards = jax.tree.map(lambda array: get_local_shard(array, 1), sharded_arrays)
        local_state = (jax.device_get(state.learner), local_shards)
        name = f"{event}-{state.learner.steps}-{jax.process_index()}"
        (directory / name).write_bytes(pickle.dumps(local_state))
        return state

    Checkpointer.save = lambda self, state: save(self, dump_state("saved", state))
    Checkpointer.restore = lambda self, state: dump_state("restored", restore(self, state))


@pytest.mark.parametrize("in_bucket", [pytest.param(False, marks=pytest.mark.slow), True])
def test_two_hosts_resume_their_own_replay_after_a_kill(in_bucket, bucket, tmp_path):
    config = LONG_CONFIG.replace({"devices": 0, "replay.capacity": 160, "eval.episodes": 1})
    output_directory = f"{bucket}/run" if in_bucket else tmp_path / "run"
    hooks = [functools.partial(_install_state_dumps, tmp_path)]
    hosts = start_two_hosts(config, output_directory, before=hooks)
    hosts[0].wait_until(lambda: get_logged_steps(output_directory) > 550)
    for host in hosts:
        host.send_signal(signal.SIGKILL)
    assert [host.wait().status for host in hosts] == [-signal.SIGKILL] * 2

    steps = CheckpointStore(jt.load_run(output_directory).path).get_latest_steps()
    steps_flag = f"--steps={steps // 100 * 100 + 200}"
    results = [
        host.wait() for host in start_two_hosts(config, output_directory, steps_flag, before=hooks)
    ]
    assert [result.status for result in results] == [0, 0], results
    first, second = (json.loads(result.stdout) for result in results)
    assert first == second
    assert first["resumed_from"] == steps >= 400
    assert_run_is_consistent(output_directory)

    def load_dumps(event, steps):
        paths = [tmp_path / f"{event}-{steps}-{index}" for index in range(2)]
        return [pickle.loads(path.read_bytes()) for path in paths]

    assert_trees_equal(load_dumps("restored", steps), load_dumps("saved", steps))
    (learner, (entries, _)), (other_learner, (other_entries, _)) = load_dumps(
        "saved", first["steps"]
    )
    assert_trees_equal(learner, other_learner)
    assert entries.frame.shape[1] == 2
    assert not np.array_equal(entries.frame, other_entries.frame)


@pytest.mark.parametrize(
    "config",
    [
        ALL_DEVICES_CONFIG,
        make_tiny_config("rainbow", "Breakout", {"devices": 0}),
        make_tiny_config("pqn", changes={"devices": 0}),
    ],
)
@pytest.mark.slow
def test_two_hosts_match_two_devices_and_resume_interchangeably(config, tmp_path):
    def train_on_two_hosts(output_directory, steps):
        results = [
            host.wait() for host in start_two_hosts(config.replace(steps=steps), output_directory)
        ]
        assert [result.status for result in results] == [0, 0], results

    def train_on_one_host(output_directory, steps):
        assert (
            processes.start_training(config.replace(steps=steps), output_directory, devices=2)
            .wait()
            .status
            == 0
        )

    run_a = jt.Run(tmp_path / "a")
    run_b = jt.Run(tmp_path / "b")
    for steps, (first, second) in {400: (run_a, run_b), 600: (run_b, run_a)}.items():
        train_on_two_hosts(first.path, steps)
        train_on_one_host(second.path, steps)
        assert_trees_equal(CheckpointStore(run_a.path).load(), CheckpointStore(run_b.path).load())
    timing_columns = ["seconds", "steps_per_second"]
    assert run_a.metrics.drop(columns=timing_columns).equals(
        run_b.metrics.drop(columns=timing_columns)
    )


def test_signal_to_one_host_saves_and_stops_both(tmp_path):
    hosts = start_two_hosts(LONG_CONFIG.replace(devices=0), tmp_path)
    hosts[0].wait_until(lambda: get_logged_steps(tmp_path) > 200)
    hosts[1].send_signal(signal.SIGTERM)
    assert [host.wait().status for host in hosts] == [75, 75]
    assert CheckpointStore(tmp_path).get_latest_steps() == get_logged_steps(tmp_path)
    train_to_completion(
        LONG_CONFIG.replace(steps=get_logged_steps(tmp_path) // 100 * 100 + 100), tmp_path
    )
    assert_run_is_consistent(tmp_path, stop_count=1)


def _shorten_shutdown_timeout():
    cli._EXIT_TIMEOUT_SECONDS = 0.5


def test_killed_host_fails_the_other(tmp_path):
    first, second = start_two_hosts(
        LONG_CONFIG.replace(devices=0), tmp_path, before=[_shorten_shutdown_timeout]
    )
    first.wait_until(lambda: CheckpointStore(tmp_path).get_latest_steps())
    second.send_signal(signal.SIGKILL)
    result = first.wait()
    assert (result.status, jt.load_run(tmp_path).status.state) == (1, "failed"), result
    assert "A host has failed or disconnected" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "second_host_arguments", "message"),
    [
        ([], ["--seed=1"], "seed=0 (host 0), seed=1 (host 1)"),
        ([], ["--out=elsewhere"], "Host 1 does not share the directory"),
        ([], ["--init=missing"], "missing does not exist"),
        (["--set=env.num_envs=3"], [], "The 2 hosts must divide env.num_envs"),
    ],
)
def test_input_error_on_one_host_fails_all_hosts(
    arguments, second_host_arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for host in start_two_hosts(
        ALL_DEVICES_CONFIG, "run", *arguments, second_host_arguments=second_host_arguments
    ):
        result = host.wait()
        assert result.status == 2, result
        assert message in result.stderr
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("index", [0, 1])
def test_join_hosts_times_out_without_the_other_host(index, tmp_path):
    arguments = *make_host_flags(processes.find_free_loopback_address(), index), "--join-seconds=1"
    result = processes.start_training(
        ALL_DEVICES_CONFIG, tmp_path / "run", *arguments, before=[_shorten_shutdown_timeout]
    ).wait()
    assert (result.status, (tmp_path / "run").exists()) == (1, False), result
    assert "Not all hosts joined within --join-seconds=1" in result.stderr


@pytest.fixture
def initialize_calls(monkeypatch):
    """Stubs `jax.distributed.initialize`, and returns the list of its keyword arguments."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    return calls


def test_cluster_detection_requires_the_distributed_flag_alone(initialize_calls, tmp_path):
    for arguments in [
        [],
        ["--distributed"],
        ["--distributed", *make_host_flags("10.0.0.1:8476", 1)],
    ]:
        assert cli.run(["train", "CartPole", f"--out={tmp_path}", "--dry-run", *arguments]) == 0
    detected_cluster, explicit_cluster = initialize_calls
    assert list(detected_cluster) == ["initialization_timeout"]
    assert explicit_cluster == detected_cluster | {
        "coordinator_address": "10.0.0.1:8476",
        "coordinator_bind_address": None,
        "num_processes": 2,
        "process_id": 1,
        "cluster_detection_method": "deactivate",
    }


def test_join_hosts_rejects_undetected_cluster(monkeypatch):
    def initialize(**_):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with pytest.raises(jt.InputError, match=r"detects no cluster.*Pass --coordinator"):
        distributed.join_hosts(None, None, None, 60)


@pytest.mark.parametrize(
    ("explicit_cluster", "message"),
    [
        (("127.0.0.1:1", 2, None), "together"),
        ((None, 2, 0), "together"),
        (("127.0.0.1", 2, 0), "must be HOST:PORT"),
        (("http://127.0.0.1:1", 2, 0), "must be HOST:PORT"),
        (("127.0.0.1:70000", 2, 0), "port=70000 must"),
        (("127.0.0.1:1", 0, 0), "--hosts=0 must"),
        (("127.0.0.1:1", 2, 2), "--host-index=2 must be from 0 to 1"),
    ],
)
def test_join_hosts_rejects_invalid_flags(explicit_cluster, message, initialize_calls):
    with pytest.raises(jt.InputError, match=message):
        distributed.join_hosts(*explicit_cluster, 60)
    assert not initialize_calls
