"""softmax and log_softmax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_trees_close,
    check,
    expect,
    normal,
    uniform,
    value_and_gradients,
)

import jaxloss

pytestmark = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_16_bit_types_over_several_tiles(name, dtype, implementation):
    x = normal(0, (5, 2305), dtype, scale=3.0)
    value, _ = check(name, x=x, implementation=implementation)
    chex.assert_type(value, dtype)


def test_float64(name, x64):
    value, _ = check(name, x=normal(0, (5, 1100), np.float64, scale=3.0))
    chex.assert_type(value, np.float64)


@pytest.mark.parametrize("shape", [(7,), (3, 1), (2, 3, 4, 5), (0, 4)])
def test_any_rank_and_size(name, shape):
    check(name, x=normal(0, shape))


@pytest.mark.parametrize("axis", [0, -2, (0, 2), (2, 1), None])
def test_axis_and_where_mean_what_they_do_in_jax_nn(name, axis):
    arguments = {"x": normal(0, (3, 4, 5)), "axis": axis, "where": uniform(1, (4, 5)) > 0.7}
    ours, theirs = (
        value_and_gradients(getattr(module, name), ["x"], arguments) for module in (jaxloss, jax.nn)
    )
    assert_trees_close(ours, theirs)


@pytest.mark.smoke
def test_absent_classes_and_empty_rows(name, implementation):
    x, where = normal(0, (4, 1300)), uniform(1, (4, 1300)) > 0.8
    where[0] = False
    where[1, :1100] = False
    x[2, ::2] = -np.inf
    absent = ~where | (x == -np.inf)
    x[~where] = np.resize([np.nan, np.inf, 1e30], (~where).sum())

    value, gradients = check(name, x=x, where=where, implementation=implementation)
    np.testing.assert_array_equal(value[absent], 0 if name == "softmax" else -np.inf)
    np.testing.assert_array_equal(gradients["x"][absent], 0)


def test_every_element_keeps_its_relative_accuracy(name, implementation):
    x = np.float32([[20, 0, 0], [-3, 30, 1], [1e8, 1e8, 1e8], [-1e30, -1e30, -2e30]])
    x = np.pad(x, [(0, 0), (1100, 0)], constant_values=-np.inf)
    value = getattr(jaxloss, name)(x, implementation=implementation)
    assert_close(value, expect(name, x=x)[0], scale=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_or_infinity_spoils_its_own_row_only(name, bad):
    x = normal(0, (2, 2305))
    x[0, 3] = bad
    value, _ = check(name, x=x)
    assert np.isnan(value[0]).all()


@pytest.mark.parametrize("shape", [(5,), (1, 5), (3, 1), (2, 1, 5)], ids=str)
def test_a_mask_may_be_larger_than_x_as_in_jax_nn(name, shape):
    x, where = normal(0, shape), np.tri(3, 5, dtype=bool)
    whole = np.broadcast_to(x, np.broadcast_shapes(shape, where.shape))
    assert_close(getattr(jaxloss, name)(x, where=where), getattr(jax.nn, name)(whole, where=where))
