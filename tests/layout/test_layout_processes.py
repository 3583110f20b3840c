"""Two processes, joined over loopback, with the class axis spanning both."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from cuda_compile import in_subprocess
from helpers import assert_close, expect, head_inputs
from jax import P

import jaxloss

HEAD = head_inputs((6,), 12, ignored=0.3)
ODD = head_inputs((5,), 7)


def one_process(address, rank):
    """This process's share of the results. It imports no conftest, so it sets its own devices."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"), explicit)
    own_classes = HEAD["head"][:, 6 * rank : 6 * rank + 6]
    head, hidden, labels = (
        jax.make_array_from_process_local_data(jax.NamedSharding(mesh, spec), own)
        for own, spec in [
            (own_classes, P(None, "model")),
            (HEAD["hidden"], P("data")),
            (HEAD["labels"], P("data")),
        ]
    )

    @jax.jit
    def step(hidden, head, labels):
        loss = jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1), has_aux=True)
        (value, stats), gradients = loss(hidden, head, labels, return_stats=True)
        return value, gradients, jaxloss.Metrics.from_stats(stats)

    value, (by_hidden, by_head), metrics = step(hidden, head, labels)
    layout = jaxloss.MeshLayout("data", "model")
    padded = jaxloss.parallelize(jaxloss.linear_cross_entropy, mesh, layout)(**ODD)
    results = {
        "loss": float(value),
        "hidden": np.concatenate([shard.data for shard in by_hidden.addressable_shards]).tolist(),
        "head": np.asarray(by_head.addressable_data(0)).tolist(),
        "count": int(metrics.compute()["count"]),
        "padded": float(padded),
    }
    jax.distributed.shutdown()
    return results


def test_classes_split_between_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(in_subprocess, one_process, address, r, timeout=240) for r in (0, 1)]
    results = [run.result().result for run in runs]

    loss, pull = expect("linear_cross_entropy", **HEAD)
    gradients = pull(1.0)
    for result in results:
        assert_close(np.float32(result["loss"]), loss)
        assert_close(np.float32(result["hidden"]), gradients["hidden"])
        assert_close(np.float32(result["padded"]), expect("linear_cross_entropy", **ODD)[0])
        assert result["count"] == (HEAD["labels"] >= 0).sum()
    assert_close(np.hstack([np.float32(result["head"]) for result in results]), gradients["head"])
