"""Trains a graph convolutional network on a few labelled nodes, and scores all the others.

One call to `jaxloss.cross_entropy` gives the training nodes' loss and every split's accuracy.
The model and its settings are those of Kipf and Welling (ICLR 2017).
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from common import (
    IGNORED,
    InputError,
    Params,
    State,
    dropout,
    file_errors,
    one_line_errors,
    positive,
    require_extra,
)
from graphs import SPLITS, TRAIN, UNUSED, Graph, digits_graph, load_graph
from jax import Array
from jax.sharding import AxisType, PartitionSpec

import jaxloss
from jaxloss.selfcheck import peers

with suppress(ModuleNotFoundError):  # `require_extra` reports it.
    import optax
    from matplotlib.figure import Figure

HIDDEN, DROPOUT, LEARNING_RATE, L2 = 16, 0.5, 0.01, 5e-4
LAYOUT = jaxloss.MeshLayout(batch="nodes")
BY_NODE = PartitionSpec("nodes")


class Sparse(NamedTuple):
    """The nonzero entries of a matrix with a row per node."""

    rows: Array
    columns: Array
    values: Array


class Inputs(NamedTuple):
    features: Sparse
    adjacency: Sparse
    labels: Array
    split: Array


def to_devices(graph: Graph, devices: int) -> Inputs:
    """Splits the nodes and the matrices' entries evenly, padding with ones that add nothing."""

    def spread(array: np.ndarray, filler: int = 0) -> Array:
        padded = np.pad(array, (0, -len(array) % devices), constant_values=filler)
        return jax.device_put(padded, BY_NODE)

    loops = np.tile(np.arange(len(graph.labels)), (2, 1))
    targets, sources = np.unique(np.hstack([graph.edges, graph.edges[::-1], loops]), axis=1)
    degrees = np.bincount(targets)
    edge_weights = (degrees[targets] * degrees[sources]) ** -0.5
    nonzero = graph.features.nonzero()
    return Inputs(
        features=Sparse(*map(spread, (*nonzero, graph.features[nonzero]))),
        adjacency=Sparse(*map(spread, (targets, sources, edge_weights))),
        labels=spread(np.where(graph.split == UNUSED, IGNORED, graph.labels), IGNORED),
        split=spread(graph.split, UNUSED),
    )


def network(params: Params, inputs: Inputs, key: Array | None = None) -> Array:
    """Every node's logits. With a key, dropout is on."""

    def multiply(sparse: Sparse, dense: Array) -> Array:
        terms = sparse.values[:, None] * dense[sparse.columns]
        product = jax.ops.segment_sum(terms, sparse.rows, len(inputs.labels))
        return jax.lax.with_sharding_constraint(product, BY_NODE)

    feature_key, hidden_key = (None, None) if key is None else jax.random.split(key)
    kept = inputs.features._replace(values=dropout(feature_key, inputs.features.values, DROPOUT))
    hidden = jax.nn.relu(multiply(inputs.adjacency, multiply(kept, params["first"])))
    return multiply(inputs.adjacency, dropout(hidden_key, hidden, DROPOUT) @ params["second"])


def loss_and_metrics(logits: Array, inputs: Inputs) -> tuple[Array, jaxloss.Metrics]:
    """Nodes of weight 0 add nothing to the loss or its gradient, but are still scored."""
    loss, stats = jaxloss.cross_entropy(
        logits, inputs.labels, weights=inputs.split == TRAIN, return_stats=True, layout=LAYOUT
    )
    return loss, jaxloss.Metrics.from_stats(
        stats, groups=inputs.split, num_groups=len(SPLITS), weighted=False, layout=LAYOUT
    )


def optax_loss(logits: Array, inputs: Inputs) -> tuple[Array, None]:
    return peers.optax_loss(logits, inputs.labels, inputs.split == TRAIN), None


@partial(jax.jit, static_argnames=("loss", "features", "classes", "epochs"))
def train(
    loss: Callable, inputs: Inputs, seed: int, features: int, classes: int, epochs: int
) -> tuple[jaxloss.Metrics, Any]:
    """The trained network's metrics without dropout, and what `loss` reported in each epoch."""
    first_key, second_key, dropout_key = jax.random.split(jax.random.key(seed), 3)
    glorot = jax.nn.initializers.glorot_uniform()
    params = {
        "first": glorot(first_key, (features, HIDDEN)),
        "second": glorot(second_key, (HIDDEN, classes)),
    }
    decay = optax.add_decayed_weights(L2, mask={"first": True, "second": False})
    optimizer = optax.chain(decay, optax.adam(LEARNING_RATE))

    def epoch(state: State, key: Array) -> tuple[State, Any]:
        params, optimizer_state = state
        gradient_of = jax.grad(lambda p: loss(network(p, inputs, key), inputs), has_aux=True)
        gradients, metrics = gradient_of(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), metrics

    keys = jax.random.split(dropout_key, epochs)
    (params, _), history = jax.lax.scan(epoch, (params, optimizer.init(params)), keys)
    return loss_and_metrics(network(params, inputs), inputs)[1], history


def save_plot(path: Path, title: str, final: jaxloss.Metrics, history: jaxloss.Metrics) -> None:
    leaves, structure = jax.tree.flatten(jax.device_get(history))
    epochs = [structure.unflatten(epoch).compute() for epoch in zip(*leaves, strict=True)]
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{title}\nlines: training passes, with dropout; dots: after, without it")
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for group, split in enumerate(SPLITS):
            curve = [figures[name][group] for figures in epochs]
            axes.plot(curve, color=f"C{group}", linewidth=1, label=split)
            axes.plot(len(epochs), final.compute()[name][group], "o", color=f"C{group}")
        axes.set(xlabel="epoch", ylabel=name)
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    try:
        with file_errors(path):
            figure.savefig(path, dpi=120)
    except ValueError as unknown_format:
        raise InputError(f"{path}: {unknown_format}") from unknown_format


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--graph",
        type=Path,
        help="an .npz file of features [nodes, features], labels [nodes], edges [2, edges] and "
        "split [nodes]: 0 train, 1 validation, 2 test, 3 unused (default: handwritten digits)",
    )
    add("--seeds", type=positive(int), default=10, help="runs to average (default: %(default)s)")
    add("--epochs", type=positive(int), default=200, help="default: %(default)s")
    add("--devices", type=positive(int), default=1, help="to split the nodes over (default: 1)")
    add("--plot", type=Path, default="node_classification.png", help="default: %(default)s")
    return parser.parse_args(argv)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    require_extra("examples", "matplotlib")
    if args.devices > jax.device_count():
        raise InputError(
            f"--devices is {args.devices}, but JAX has {jax.device_count()}; "
            f"set JAX_NUM_CPU_DEVICES={args.devices} to split a CPU"
        )
    graph = load_graph(args.graph) if args.graph else digits_graph()
    nodes, features = graph.features.shape
    classes = int(graph.labels[graph.split != UNUSED].max()) + 1
    title = args.graph.name if args.graph else "handwritten digits"
    sizes = ", ".join(f"{(graph.split == code).sum():,} {name}" for code, name in enumerate(SPLITS))
    print(f"{title}: {nodes:,} nodes ({sizes}), {classes} classes, {args.devices} device(s)")

    with jax.set_mesh(jax.make_mesh((args.devices,), ("nodes",), (AxisType.Auto,))):
        inputs = to_devices(graph, args.devices)
        runs = {
            name: [
                jax.device_get(train(loss, inputs, seed, features, classes, args.epochs))
                for seed in range(args.seeds)
            ]
            for name, loss in {"jaxloss": loss_and_metrics, "optax": optax_loss}.items()
        }

    print(f"\nAccuracy in percent: mean and standard deviation over {args.seeds} seed(s)")
    print(f"{'loss':<10}" + "".join(f"{split:>18}" for split in SPLITS))
    for name, results in runs.items():
        accuracies = 100 * np.array([final.compute()["accuracy"] for final, _ in results])
        cells = [f"{split.mean():.2f} +- {split.std():.2f}" for split in accuracies.T]
        print(f"{name:<10}" + "".join(f"{cell:>18}" for cell in cells))
    save_plot(args.plot, f"{title}, first seed", *runs["jaxloss"][0])
    print(f"\nSaved the curves to {args.plot}")


if __name__ == "__main__":
    main()
