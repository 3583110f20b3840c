"""JAX's debugging and strictness settings change no result."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivatives import differentiator, drawn_mode
from hard_rows import LARGE, SMALL, drawn_form, hard_call, seeds
from helpers import IGNORED, assert_close, expect, head_inputs, logits_inputs, normal, split_arrays
from jax.experimental import checkify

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
    "entropy": lambda x: sum(jaxloss.linear_log_probs(x, HEAD, LABELS, return_entropy=True)).sum(),
    "cold trained head": lambda x: jaxloss.linear_log_probs(
        np.eye(4, dtype=np.float32), x, LABELS, temperature=0.001
    ).sum(),
    "clipped": lambda x: jaxloss.clip_gradient(x, 0.5).sum(),
    "nll": lambda x: jaxloss.nll_loss(x, TARGETS),
    "forward mode": lambda x: jax.jvp(jaxloss.log_softmax, (x,), (x,))[1][0, 0],
}


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@contextlib.contextmanager
def every_operation_checked():
    with jax.debug_nans(True), jax.disable_jit(), strict_promotion():
        yield


@pytest.mark.parametrize("mode", [strict_promotion, every_operation_checked])
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_the_same(name, mode):
    expected = jax.value_and_grad(CALLS[name])(jnp.asarray(LOGITS))
    with mode():
        result = jax.value_and_grad(CALLS[name])(jnp.asarray(LOGITS))
    chex.assert_trees_all_close(*jax.tree.map(np.float32, (result, expected)), rtol=0.01, atol=1e-4)


def derivatives_of_a_draw(seed):
    """A seeded call with masks and dropped rows, as a function that gives its derivative."""
    form = drawn_form(seed, LARGE if seed % 3 == 0 else SMALL)
    arguments, direction, cotangent = hard_call(form, seed, junk=False)
    arrays, static = split_arrays(arguments)
    point = {name: arrays.pop(name) for name in direction}
    operands = jax.tree.map(jnp.asarray, (point, arrays, direction, cotangent))
    return differentiator(form.name, drawn_mode(seed), static), operands


@pytest.mark.parametrize("seed", seeds(40_000, 11))
def test_no_operation_makes_a_nan_or_promotes_a_type(seed):
    function, operands = derivatives_of_a_draw(seed)
    with every_operation_checked():
        result = function(*operands)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("seed", seeds(50_000, 11))
def test_checkify_finds_nothing(seed):
    function, operands = derivatives_of_a_draw(seed)
    error, _ = jax.jit(checkify.checkify(function, checkify.all_checks))(*operands)
    assert error.get() is None


@pytest.mark.parametrize("through_head", [False, True])
def test_checkify_finds_nothing_around_vmap(through_head):
    inputs = (
        head_inputs((2, 1100), 64, ignored=0.1) if through_head else logits_inputs((2, 64), 1024)
    )
    function = jaxloss.linear_cross_entropy if through_head else jaxloss.cross_entropy
    mapped = jax.vmap(jax.value_and_grad(function), (0, None, 0) if through_head else 0)
    error, result = jax.jit(checkify.checkify(mapped, checkify.all_checks))(*inputs.values())
    assert error.get() is None
    chex.assert_trees_all_close(result, mapped(*inputs.values()), atol=1e-6)


def test_a_failed_shortcut_makes_no_nan():
    logits, labels = logits_inputs((64,), 1024).values()
    logits[:2] += 200 * (np.arange(1024) == 1000)
    labels[:2] = IGNORED, 0
    with every_operation_checked():
        loss, _ = jax.value_and_grad(jaxloss.cross_entropy)(logits, labels)
    assert_close(loss, expect("cross_entropy", logits=logits, labels=labels)[0])
