"""clip_gradient."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloss

pytestmark = pytest.mark.smoke

X = np.float32([5, -7, 0.25, 1, 2])
COTANGENT = np.float32([3, -3, 0.25, -np.inf, np.nan])


def clipped(x, bound):
    value, pull = jax.vjp(lambda x: jaxloss.clip_gradient(x, bound), x)
    return value, *pull(jnp.asarray(COTANGENT, x.dtype))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host bound", "traced bound"])
def test_the_value_is_unchanged_and_the_cotangent_is_clipped(wrap, dtype):
    expected = X.astype(dtype), np.array([0.5, -0.5, 0.25, -0.5, np.nan], dtype)
    result = wrap(clipped)(jnp.asarray(X, dtype), np.float32(0.5))
    chex.assert_trees_all_equal_dtypes(result, expected)
    np.testing.assert_array_equal(np.float32(result), np.float32(expected))


def test_vmap_over_the_bound():
    _, gradients = jax.vmap(clipped, (None, 0))(jnp.asarray(X), jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(gradients[:, 0], [1, 2])


def test_a_negative_bound_is_loud():
    with pytest.raises(ValueError, match="bound"):
        jaxloss.clip_gradient(X, -1.0)
    assert np.isnan(jax.jit(clipped)(X, -1.0)[1]).all()
