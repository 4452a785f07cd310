"""Starts a Ray cluster of two one-core nodes on loopback, prints its address, and waits for EOF."""

import sys

from frcnn.runtime.cluster import private_ray

if __name__ == "__main__":
    with private_ray():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, object_store_memory=300 << 20, node_ip_address="127.0.0.1")
    try:
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
