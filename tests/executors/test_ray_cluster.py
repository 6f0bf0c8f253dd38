"""The resources that a run requests. Only tests/isolated_ray.py starts Ray."""

import pytest

from jaxtransfer import InputError

ray_cluster = pytest.importorskip("jaxtransfer.executors.ray_cluster")

GIB = 1 << 30
HEAD_NODE = {"memory": 99 * GIB}
CPU_NODE = {"CPU": 16, "memory": 8 * GIB}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([HEAD_NODE], {"CPU": 1, "memory": 3 * GIB}),
        ([HEAD_NODE, CPU_NODE], {"CPU": 1, "memory": 3 * GIB}),
        (
            [CPU_NODE, CPU_NODE | {"GPU": 4}, CPU_NODE | {"GPU": 2}],
            {"GPU": 1, "CPU": 4, "memory": GIB},
        ),
        ([CPU_NODE | {"TPU": 8}], {"TPU": 1, "CPU": 2, "memory": GIB}),
    ],
)
def test_run_resources_fit_smallest_node(nodes, expected):
    assert ray_cluster.get_run_resources(nodes, 2 * GIB) == expected


def test_run_resources_reject_run_larger_than_every_node():
    with pytest.raises(InputError, match="no node"):
        ray_cluster.get_run_resources([HEAD_NODE, CPU_NODE], 8 * GIB)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([CPU_NODE], {"CPU": 2, "memory": 3 * GIB}),
        ([CPU_NODE | {"GPU": 4}, {"CPU": 1, "GPU": 1}], {"GPU": 2, "CPU": 8, "memory": GIB}),
        ([CPU_NODE | {"TPU": 8}], {"TPU": 2, "CPU": 4, "memory": GIB}),
    ],
)
def test_run_resources_include_every_device(nodes, expected):
    assert ray_cluster.get_run_resources(nodes, 2 * GIB, device_count=2) == expected


@pytest.mark.parametrize(
    ("resource", "message"), [({"GPU": 2}, "more than GPU=2"), ({"TPU": 4}, "cannot use 3 TPU")]
)
def test_run_resources_reject_impossible_device_count(resource, message):
    with pytest.raises(InputError, match=message):
        ray_cluster.get_run_resources([CPU_NODE | resource], GIB, device_count=3)


@pytest.mark.parametrize(
    ("max_count", "expected"),
    [(4, {"GPU": 2, "CPU": 12, "memory": GIB}), (0, {"CPU": 2, "memory": 2 * GIB})],
)
def test_executor_requests_gpus_of_workers_scaled_to_zero(max_count, expected, monkeypatch, caplog):
    from ray.core.generated import autoscaler_pb2

    node_type = {"resources": {"CPU": 24, "GPU": 4}, "max_count": max_count}
    cluster_config = autoscaler_pb2.ClusterConfig(node_group_configs=[node_type])
    ray = ray_cluster.ray
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": CPU_NODE}])
    monkeypatch.setattr(ray._private.state.state, "get_cluster_config", lambda: cluster_config)
    [worker] = ray_cluster.RayExecutor(devices_per_worker=2).make_workers(None, [GIB])
    assert worker.keywords["resources"] == expected
    assert ("runs use the CPU" in caplog.text) == ("GPU" not in expected)
