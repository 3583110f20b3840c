"""A row's bits depend neither on the other rows nor on whether a gradient is taken."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, head_inputs, logits_inputs, normal

import jaxloss

each_type = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])


def with_gradient(function):
    @jax.jit
    def both(x, cotangent, *rest):
        value, pull = jax.vjp(lambda x: function(x, *rest), x)
        return value, *pull(cotangent.astype(value.dtype))

    return both


def assert_later_rows_equal(first, second):
    chex.assert_trees_all_equal(*jax.tree.map(lambda x: np.float32(x[1:]), (first, second)))


@pytest.mark.smoke
@each_type
@pytest.mark.parametrize("name", ["cross_entropy", "softmax", "log_softmax"])
def test_a_hard_row_changes_no_other_row(name, dtype):
    logits, labels = logits_inputs((128,), 1000, dtype).values()
    options = {"labels": labels, "reduction": "none"} if name == "cross_entropy" else {}
    run = with_gradient(lambda x: getattr(jaxloss, name)(x, **options))
    cotangent = normal(2, 128 if options else logits.shape)
    for peak in (60, np.nan):
        changed = logits.copy()
        changed[0, labels[0] - 1] = peak
        assert_later_rows_equal(run(logits, cotangent), run(changed, cotangent))


@each_type
@pytest.mark.parametrize("strategy", ["speed", "memory"])
def test_a_heavy_or_ignored_row_changes_no_other_row_of_a_head(strategy, dtype):
    hidden, head, labels = head_inputs((1100,), 2305, dtype, features=40).values()

    def loss(hidden, labels, weights):
        options = {"weights": weights, "reduction": "none", "strategy": strategy}
        return jaxloss.linear_cross_entropy(hidden, head, labels, **options)

    run, first, ones = with_gradient(loss), np.arange(1100) == 0, np.ones(1100, np.float32)
    plain = run(hidden, ones, labels, ones)
    assert_later_rows_equal(plain, run(hidden, ones, labels, ones + 999 * first))
    assert_later_rows_equal(plain, run(hidden, ones, np.where(first, IGNORED, labels), ones))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "shape", [(1024, 256, 10_000), (700, 48, 30_000), (100, 64, 3000), (1100, 8, 10)], ids=str
)
def test_log_probs_are_the_same_with_any_gradient(shape, dtype):
    hidden, head, labels = head_inputs(shape[:1], shape[2], dtype, features=shape[1]).values()

    def total(hidden, head):
        log_probs = jaxloss.linear_log_probs(hidden, head, labels)
        return log_probs.sum(), log_probs

    alone = jax.jit(total)(hidden, head)[1]
    for trained in (0, (0, 1)):
        _, beside = jax.jit(jax.grad(total, trained, has_aux=True))(hidden, head)
        np.testing.assert_array_equal(beside, alone)


@pytest.mark.parametrize("through_head", [False, True])
@pytest.mark.parametrize("classes", [1000, 9001, 40_000])
def test_a_kernel_gives_the_same_value_with_its_gradient(
    classes, through_head, interpreter, monkeypatch
):
    # These few rows stand for many.
    monkeypatch.setattr("jaxloss_kernels.gpu.plan._BUSY_BLOCKS", 1)
    first, *rest = (head_inputs if through_head else logits_inputs)((4,), classes).values()
    function = jaxloss.linear_cross_entropy if through_head else jaxloss.cross_entropy

    def loss(x):
        total, stats = function(x, *rest, return_stats=True, implementation=interpreter)
        return total, stats.loss

    beside, _ = jax.jit(jax.value_and_grad(loss, has_aux=True))(first)
    chex.assert_trees_all_equal(beside, jax.jit(loss)(first))
