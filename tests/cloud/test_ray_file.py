"""launch/ray.yaml, against Ray's schema and its scheduler function. No test starts Ray."""

import functools
import json
from pathlib import Path

import pytest

from tests.cloud.harness import REPOSITORY_ROOT

ray = pytest.importorskip("ray")
GIB = 1 << 30


@pytest.fixture
def cluster():
    import yaml

    return yaml.safe_load((REPOSITORY_ROOT / "launch/ray.yaml").read_text())


def test_cluster_file_matches_schema(cluster):
    import jsonschema

    schema = json.loads(
        Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text()
    )
    assert list(jsonschema.Draft7Validator(schema).iter_errors(cluster)) == []


@pytest.mark.parametrize(
    ("run_count", "run_bytes", "worker_count"),
    [  # A worker has 16 cores and 56 GiB, and a process takes 1 GiB more than its run.
        (1, GIB, 1),
        (40, GIB, 3),
        (40, 7 * GIB, 6),
        (1000, GIB, 8),
    ],
)
def test_autoscaler_starts_workers_for_runs(cluster, run_count, run_bytes, worker_count):
    from ray.autoscaler._private import resource_demand_scheduler as scheduler
    from ray.autoscaler._private.util import fill_node_type_min_max_workers

    from jaxtransfer.executors.ray_cluster import get_run_resources

    fill_node_type_min_max_workers(cluster)
    node_types = cluster["available_node_types"]
    nodes = [node_type["resources"] for node_type in node_types.values()]
    requests = [get_run_resources(nodes, run_bytes)] * run_count
    scorer = functools.partial(
        scheduler._default_utilization_scorer, node_availability_summary=None
    )
    added, _ = scheduler.get_nodes_for(
        node_types, {"head": 1}, "head", cluster["max_workers"], requests, scorer
    )
    assert added == {"worker": worker_count}
