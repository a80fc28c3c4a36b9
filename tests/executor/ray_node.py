"""One node of a test's cluster, on loopback: `ray_node.py FOLDER [HEAD]`. It lasts until its input ends."""

import sys

from nbxtune.executor.ray.connection import private_ray

folder, *head = sys.argv[1:]
with private_ray():
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # So that the test does not wait half a minute for a node to be declared dead.
    impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    parameters = RayParams(
        gcs_address=head[0] if head else None,
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=100 * 2**20,
        temp_dir=folder,
        no_monitor=True,
        include_log_monitor=False,
        include_dashboard=False,
        dashboard_agent_listen_port=0,
        _system_config={} if head else impatient,
    )
    node = Node(parameters, head=not head, spawn_reaper=False)
    print(node.gcs_address, flush=True)
    sys.stdin.read()
