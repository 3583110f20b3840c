"""Row statistics and metrics cover all shards."""

import chex
import jax
import numpy as np
import pytest
from helpers import dense_targets, head_inputs, logits_inputs, uniform
from jax import P
from layouts import BOTH, DATA, PLACES, Place, make_mesh

import jaxloss
from jaxloss import Metrics


def with_ties(rows, classes):
    inputs = logits_inputs((rows,), classes, ignored=0.2)
    return inputs | {"logits": np.round(inputs["logits"] / 2), "weights": uniform(0, rows) > 0.7}


@pytest.mark.parametrize(
    ("how", "function", "arguments"),
    [
        ("explicit", jaxloss.cross_entropy, with_ties(16, 12)),
        (
            "parallelize",
            jaxloss.cross_entropy,
            with_ties(7, 5) | {"labels": dense_targets(0, (7, 5))},
        ),
        ("shard_map", jaxloss.linear_cross_entropy, head_inputs((4, 3), 12, ignored=0.2)),
        ("parallelize", jaxloss.linear_cross_entropy, head_inputs((7,), 3, ignored=0.2)),
    ],
    ids=["ties", "dense", "head", "padded head"],
)
def test_row_statistics(how, function, arguments):
    split = Place(how).call(function, **arguments, return_stats=True)
    whole = function(**arguments, return_stats=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(split, whole)
    chex.assert_trees_all_close(jax.device_get(split), whole, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def scored():
    _, stats = jaxloss.cross_entropy(**with_ties(18, 12), return_stats=True)
    return jax.device_get(stats), np.arange(18) % 4


def score(stats, groups, **options):
    return Metrics.from_stats(stats, top_k=3, groups=groups, num_groups=3, **options)


def assert_same_metrics(metrics, expected):
    chex.assert_trees_all_close(metrics.compute(), expected.compute(), rtol=1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize("how", PLACES)
def test_metrics_total_every_row_once(how, scored):
    mesh = Place(how).mesh
    split = jax.device_put(scored, jax.NamedSharding(mesh, P("data")))
    if how == "parallelize":
        scored = jax.tree.map(lambda x: x[:-1], scored)
        metrics = jaxloss.parallelize(score, mesh, BOTH)(*scored)
    elif how == "shard_map":
        metrics = jax.shard_map(
            lambda *rows: score(*rows, layout=BOTH), mesh=mesh, in_specs=P("data"), out_specs=P()
        )(*split)
    else:
        metrics = score(*split, layout=BOTH if how == "auto" else None)
    assert_same_metrics(Metrics.empty(3).merge(metrics), score(*scored))


def test_metrics_under_pmap_are_the_same_on_every_device(scored):
    stacked = jax.tree.map(lambda x: x.reshape(3, 6), scored)
    metrics = jax.pmap(lambda *rows: score(*rows, layout=DATA), "data")(*stacked)
    for device in range(3):
        own = jax.tree.map(lambda x, device=device: np.asarray(x)[device], metrics)
        assert_same_metrics(own, score(*scored))


def test_metrics_in_a_scan_on_an_explicit_mesh():
    inputs = logits_inputs((3, 6), 12)

    def step(total, batch):
        _, stats = jaxloss.cross_entropy(**batch, return_stats=True)
        return total.merge(Metrics.from_stats(stats)), None

    expected, _ = step(Metrics.empty(), inputs)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        specs = {"logits": P(None, "data", "model"), "labels": P(None, "data")}
        total, _ = jax.lax.scan(step, Metrics.empty(), jax.device_put(inputs, specs))
    assert_same_metrics(total, expected)
