"""Per-example gradients, with the examples and the classes split over Explicit mesh axes."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import dense_targets, normal, uniform
from layouts import make_mesh

import jaxloss


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
def test_dense_targets_give_the_gradients_of_one_device(name):
    inputs = normal(0, (4, 3, 8)), dense_targets(1, (4, 3, 8))
    loss = partial(getattr(jaxloss, name), class_weights=uniform(2, 8))
    gradients = jax.jit(jax.vmap(jax.grad(loss)))
    expected = gradients(*inputs)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        found = gradients(*jax.device_put(inputs, jax.P("data", None, "model")))
    np.testing.assert_allclose(found, expected, atol=1e-6)
