import os
import types

import pytest

from jaxtransfer.runtime import resources

V2_FILES = {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 5\ninactive_file 50"}
V1_FILES = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 700,
    "memory.stat": "inactive_file 1\ntotal_inactive_file 50\ntotal_active_file 20",
}


@pytest.fixture
def set_cgroups(tmp_path, monkeypatch):
    """A function that fakes the cgroup files of a process on a host with 64 cores."""
    monkeypatch.setattr(resources, "_PROC_CGROUP_FILE", tmp_path / "proc_cgroup")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.delenv("PJRT_NPROC", raising=False)

    def set_cgroups(proc_cgroup, cgroups):
        for cgroup, contents in cgroups.items():
            (tmp_path / cgroup).mkdir(parents=True, exist_ok=True)
            for name, value in contents.items():
                (tmp_path / cgroup / name).write_text(f"{value}\n")
        (tmp_path / "proc_cgroup").write_text(proc_cgroup + "\n")

    return set_cgroups


def make_v1_quota(microseconds):
    return {"cpu.cfs_quota_us": microseconds, "cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("proc_cgroup", "cgroups", "expected_bytes"),
    [
        ("0::/", {}, 5000),
        ("0::/", {".": V2_FILES}, 350),
        ("0::/", {".": V2_FILES | {"memory.max": "max"}}, 5000),
        ("0::/", {".": V2_FILES | {"memory.max": 9000}}, 5000),
        ("0::/job/step", {"job": V2_FILES, "job/step": V2_FILES | {"memory.max": "max"}}, 350),
        ("0::/job/step", {"job": V2_FILES, "job/step": V2_FILES | {"memory.max": 800}}, 150),
        ("4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n0::/", {"memory": V1_FILES}, 370),
        (
            "4:memory:/",
            {"memory": {key: V1_FILES[key] for key in V1_FILES if key != "memory.stat"}},
            300,
        ),
    ],
)
def test_free_memory_respects_cgroup_limits(
    proc_cgroup, cgroups, expected_bytes, set_cgroups, monkeypatch
):
    set_cgroups(proc_cgroup, cgroups)
    monkeypatch.setattr(
        resources.psutil, "virtual_memory", lambda: types.SimpleNamespace(available=5000)
    )
    assert resources.get_free_memory_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("proc_cgroup", "cgroups", "expected_count"),
    [
        ("0::/", {}, 64),
        ("0::/", {".": {"cpu.max": "max 100000"}}, 64),
        ("0::/", {".": {"cpu.max": "200000 100000"}}, 2),
        ("0::/", {".": {"cpu.max": "250000 100000"}}, 3),
        ("0::/", {".": {"cpu.max": "10000 100000"}}, 1),
        ("0::/", {".": {"cpu.max": "9900000 100000"}}, 64),
        ("0::/a/b", {"a": {"cpu.max": "4000 1000"}, "a/b": {"cpu.max": "8000 1000"}}, 4),
        ("3:cpu,cpuacct:/docker/1f\n0::/", {"cpu": make_v1_quota(100000)}, 2),
        ("3:cpu,cpuacct:/job", {"cpu,cpuacct/job": make_v1_quota(150000)}, 3),
        ("3:cpu:/", {"cpu": make_v1_quota(-1)}, 64),
        ("3:cpu:/\n2:cpuset:/job", {"cpu/job": make_v1_quota(50000)}, 64),
    ],
)
def test_cpu_quota_limits_core_count_but_not_core_ids(
    proc_cgroup, cgroups, expected_count, set_cgroups
):
    set_cgroups(proc_cgroup, cgroups)
    assert resources.count_usable_cores() == expected_count
    assert resources.get_usable_cores() == list(range(64))


def test_workers_divide_cpu_quota_into_threads(set_cgroups, monkeypatch):
    set_cgroups("0::/", {})
    assert resources.get_thread_environment(0, 2) == {}
    set_cgroups("0::/", {".": {"cpu.max": "500000 100000"}})
    environments = [resources.get_thread_environment(index, 2) for index in range(2)]
    assert environments == [{"PJRT_NPROC": "3"}, {"PJRT_NPROC": "2"}]
    assert resources.get_thread_environment(6, 7) == {"PJRT_NPROC": "1"}
    monkeypatch.setenv("PJRT_NPROC", "2")
    assert resources.count_usable_cores() == 2
