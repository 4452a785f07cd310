"""Starts a Ray cluster of two one-core nodes on loopback, prints its address, and waits for EOF.

One of them claims a GPU, which it need not have.
"""

import sys

from frcnn.jobs.cluster import private_ray

if __name__ == "__main__":
    with private_ray():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        for gpus in (0, 1):
            cluster.add_node(
                num_cpus=1,
                num_gpus=gpus,
                object_store_memory=300 << 20,
                node_ip_address="127.0.0.1",
            )
    try:
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
