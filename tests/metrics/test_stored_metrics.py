"""What a release saved must open in every later one. Never regenerate the sample."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxloss

pytestmark = pytest.mark.smoke

SAMPLE = Path(__file__).parents[1] / "data" / "metrics_v1.npz"
# Two groups. The first has 2**33 rows with losses of log(2); the second has one, of log(4).
EXPECTED = {
    "loss": [np.log(2), np.log(4)],
    "perplexity": [2, 4],
    "accuracy": [1, 0],
    "top_k_accuracy": [1, 1],
    "label_probability": [0.5, 0.25],
    "count": [2**33, 1],
}


@pytest.fixture
def saved():
    with np.load(SAMPLE) as file:
        return dict(file)


def test_the_sample_opens_by_leaf_order_and_by_name(saved):
    structure = jax.tree.structure(jaxloss.Metrics.empty(num_groups=2))
    for metrics in jax.tree.unflatten(structure, saved.values()), jaxloss.Metrics(**saved):
        values = metrics.compute()
        for name, expected in EXPECTED.items():
            np.testing.assert_allclose(values[name], expected, rtol=1e-6, err_msg=name)
        assert "top-2" in str(metrics)


def test_the_sample_has_the_types_of_new_metrics_and_merges_with_them(saved):
    empty = jaxloss.Metrics.empty(num_groups=2)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(empty)] == [
        (x.shape, x.dtype) for x in saved.values()
    ]
    metrics = jaxloss.Metrics(**saved)
    assert empty.merge(metrics).merge(metrics).compute()["count"].tolist() == [2**34, 2]
