"""These tests run only through `make test-cluster`, where there is no network but loopback."""

import os
import socket

import pytest
from support import TESTS
from support.s3_server import s3  # noqa: F401

IS_ISOLATED = [name for _, name in socket.if_nameindex()] == ["lo"]


@pytest.fixture(scope="session", autouse=True)
def _require_isolation():
    if not IS_ISOLATED:
        pytest.exit("Ray probes outside addresses; run these tests with: make test-cluster", 2)


@pytest.fixture(scope="session")
def cluster(_require_isolation):
    """A real Ray cluster of two nodes, with one CPU each."""
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch:
        # Ray's workers inherit this, and so can import the tests' envs.
        patch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
        node = {"num_cpus": 1, "object_store_memory": 100 << 20}
        nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        nodes.add_node(**node)
    yield nodes
    nodes.shutdown()


@pytest.fixture(scope="module")
def ray(cluster):
    """This process, connected to the cluster."""
    import ray

    ray.init(address=cluster.address)
    yield ray
    ray.shutdown()
