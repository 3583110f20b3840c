"""JAX's debugging and strictness settings change no result."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, normal

import jaxloss

LOGITS = normal(0, (4, 7), jnp.bfloat16)
LABELS = np.int32([1, IGNORED, 0, 6])
TARGETS = np.float32(LABELS[:, None] == np.arange(7))
HEAD = normal(1, (7, 9))


def metrics(x):
    _, stats = jaxloss.cross_entropy(x, LABELS, label_smoothing=0.1, return_stats=True)
    return jaxloss.Metrics.from_stats(stats).merge(jaxloss.Metrics.empty()).loss[0]


CALLS = {
    "metrics": metrics,
    "dense": lambda x: jaxloss.cross_entropy(x, TARGETS, class_weights=np.ones(7), denominator=3),
    "mixed head": lambda x: jaxloss.linear_cross_entropy(x, HEAD, LABELS, temperature=2.0),
    "nll": lambda x: jaxloss.nll_loss(x, TARGETS),
    "forward mode": lambda x: jax.jvp(jaxloss.log_softmax, (x,), (x,))[1][0, 0],
}


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.parametrize("mode", [strict_promotion, jax.disable_jit])
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_the_same(name, mode):
    expected = jax.value_and_grad(CALLS[name])(jnp.asarray(LOGITS))
    with mode():
        result = jax.value_and_grad(CALLS[name])(jnp.asarray(LOGITS))
    chex.assert_trees_all_close(*jax.tree.map(np.float32, (result, expected)), rtol=0.01, atol=1e-4)
