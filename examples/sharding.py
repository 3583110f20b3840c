"""Trains one classifier with many classes on one device, in three layouts, and under `pmap`.

It prints how each run splits its arrays, what a device holds and sends, and how far the losses
differ. With fewer than four accelerators it uses eight simulated CPU devices.
"""

import argparse
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from collectives import collectives_in
from common import (
    IGNORED,
    InputError,
    Params,
    State,
    compile_step,
    one_line_errors,
    positive,
    require_extra,
)
from jax import Array, P
from jax.sharding import AxisType, Mesh

import jaxloss

with suppress(ModuleNotFoundError):  # `require_extra` reports it.
    import optax

    OPTIMIZER = optax.adam(1e-2)

FEATURES, HIDDEN, CLASSES_IN_USE = 32, 64, 200
SPECS = {"body": P(), "head": P(None, "model")}

Batch = tuple[Array, Array]


def loss(params: Params, batch: Batch, layout: jaxloss.MeshLayout | None = None) -> Array:
    """On an Explicit mesh, the arrays' types tell jaxloss the layout."""
    features, labels = batch
    hidden = jax.nn.gelu(features @ params["body"])
    return jaxloss.linear_cross_entropy(hidden, params["head"], labels, layout=layout)


class Run(NamedTuple):
    losses: list[float]
    step: jax.stages.Compiled
    shards: dict[str, tuple[int, ...]]  # what one device holds


def train_on_mesh(params: Params, batches: Sequence[Batch], devices: np.ndarray) -> Run:
    """The rows go down `devices` and the classes across."""
    with jax.set_mesh(Mesh(devices, ("data", "model"), (AxisType.Explicit,) * 2)):
        params = jax.device_put(params, SPECS)
        state, batches = (params, OPTIMIZER.init(params)), jax.device_put(batches, P("data"))
        arrays = {"features": batches[0][0], "head": params["head"]}
        shards = {name: x.sharding.shard_shape(x.shape) for name, x in arrays.items()}
        step = compile_step(loss, OPTIMIZER, state, batches[0])
        return Run(losses_of(step, state, batches), step, shards)


def train_with_pmap(params: Params, batches: Sequence[Batch], devices: np.ndarray) -> Run:
    @partial(jax.pmap, axis_name="data", devices=list(devices), donate_argnums=0)
    def update(state: State, batch: Batch) -> tuple[State, Array]:
        params, optimizer_state = state
        # With the layout, the mean is over all devices' rows, however unevenly they are padded.
        value, gradients = jax.value_and_grad(loss)(params, batch, jaxloss.MeshLayout("data"))
        gradients = jax.lax.pmean(gradients, "data")
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), value

    state = jax.tree.map(lambda x: np.stack([x] * len(devices)), (params, OPTIMIZER.init(params)))
    batches = jax.tree.map(lambda x: x.reshape(len(devices), -1, *x.shape[1:]), batches)
    shards = {"features": batches[0][0].shape[1:], "head": params["head"].shape}
    compiled = update.lower(state, batches[0]).compile()
    return Run(losses_of(update, state, batches), compiled, shards)


def losses_of(step: jax.stages.Compiled, state: State, batches: Iterable[Batch]) -> list[float]:
    losses = []
    for batch in batches:
        state, value = step(state, batch)
        losses.append(np.asarray(value).item(0))
    return losses


def make_task(steps: int, rows: int, classes: int) -> tuple[Params, list[Batch]]:
    """Noisy copies of a point for each class in use. The last third of a batch is padding."""
    sampler = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return sampler.standard_normal(shape, np.float32)

    points, in_use = normal(classes, FEATURES), sampler.integers(classes, size=CLASSES_IN_USE)
    labels = sampler.choice(in_use, (steps, rows)).astype(np.int32)
    features = points[labels] + normal(steps, rows, FEATURES)
    labels[:, rows - rows // 3 :] = IGNORED
    params = {"body": normal(FEATURES, HIDDEN), "head": normal(HIDDEN, classes)}
    scaled = {name: x / math.sqrt(len(x)) for name, x in params.items()}
    return scaled, list(zip(features, labels, strict=True))


def report(name: str, run: Run, alone: Run) -> None:
    memory = run.step.memory_analysis()
    difference = np.abs(np.subtract(run.losses, alone.losses)).max()
    print(f"\n{name}")
    print(
        f"  loss      {run.losses[0]:.4f} to {run.losses[-1]:.4f}, off by at most {difference:.7f}"
    )
    print(f"  shards    {', '.join(f'{key} {list(shape)}' for key, shape in run.shards.items())}")
    print(
        f"  memory    {memory.argument_size_in_bytes / 2**20:.2f} MiB of state and batch, "
        f"{memory.temp_size_in_bytes / 2**20:.2f} MiB of temporaries"
    )
    for each in collectives_in(run.step):
        shapes = " ".join(str(list(shape)) for shape in each.shapes)
        when = "a chunk of rows" if each.in_loop else "a step"
        print(f"  sends     {each.kind} of {shapes}: {each.bytes:,} bytes {when}")


@one_line_errors()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive(int), default=20)
    parser.add_argument("--batch", type=positive(int), default=1024, help="rows, over all devices")
    parser.add_argument("--classes", type=positive(int), default=8192)
    args = parser.parse_args(arguments)
    require_extra("examples")

    available = jax.local_devices(backend=None if jax.local_device_count() >= 4 else "cpu")
    devices = np.array(available[: 2 ** int(math.log2(len(available)))])
    if args.batch % len(devices) or args.classes % len(devices):
        raise InputError(f"--batch and --classes must be multiples of {len(devices)} devices")
    print(f"{len(devices)} devices ({devices[0].device_kind}). Figures are for one of them.")

    task = make_task(args.steps, args.batch, args.classes)
    alone = train_on_mesh(*task, devices[:1].reshape(1, 1))
    report("One device", alone, alone)
    for name, shape in {"Data": (-1, 1), "Model": (1, -1), "Data and model": (2, -1)}.items():
        report(f"{name} parallel", train_on_mesh(*task, devices.reshape(shape)), alone)
    report("Data parallel with pmap", train_with_pmap(*task, devices), alone)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
