"""Logits computed in the same program, which XLA is free to compute again for every pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal

import jaxloss

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("each_form")]

each_shape = pytest.mark.parametrize("shape", [(16, 200), (64, 200), (128, 1024)], ids=str)
each_type = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])


@each_shape
@each_type
def test_scaled_logits_are_rounded_once(shape, dtype):
    x = (11 * normal(0, shape)).astype(dtype)
    labels = np.argmax(np.float32(x * dtype(1.37)), -1)

    @jax.jit
    def results(x):
        loss = jax.value_and_grad(jaxloss.cross_entropy, has_aux=True)
        (_, stats), gradient = loss(x * 1.37, labels, reduction="sum", return_stats=True)
        return jaxloss.softmax(x * 1.37), stats, gradient

    probabilities, stats, gradient = results(x)
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.float64(probabilities).sum(-1), 1, atol=tolerance)
    np.testing.assert_allclose(np.float64(gradient).sum(-1), 0, atol=tolerance)
    assert (stats.loss >= 0).all()
    assert not stats.rank.any()


@each_shape
@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min])
def test_a_row_masked_by_addition_and_then_scaled_is_uniform(shape, fill):
    @jax.jit
    def results(x, mask):
        scores = (x + (1 - mask) * fill) / np.float32(48**0.5)
        loss = jaxloss.cross_entropy(scores, np.zeros(len(x), int), reduction="none")
        return jaxloss.softmax(scores) * shape[1], jaxloss.log_softmax(scores), loss

    share, log_probability, loss = results(normal(0, shape), np.zeros(shape, np.float32))
    np.testing.assert_allclose(share, 1, rtol=1e-5)
    np.testing.assert_allclose(log_probability, -np.log(shape[1]), rtol=1e-5)
    np.testing.assert_allclose(loss, np.log(shape[1]), rtol=1e-5)


@each_shape
def test_a_bfloat16_dense_layer_ranks_its_own_prediction_first(shape):
    sizes = (shape[0], 32), (32, shape[1]), shape[1:]
    hidden, head, bias = (normal(seed, size, jnp.bfloat16) for seed, size in enumerate(sizes))

    @jax.jit
    def statistics(hidden, labels):
        return jaxloss.cross_entropy(hidden @ head + bias, labels, return_stats=True)[1]

    predictions = statistics(hidden, np.zeros(shape[0], np.int32)).prediction
    assert not statistics(hidden, predictions).rank.any()


@each_shape
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("normalized", [False, True])
def test_16_bit_targets_give_the_gradient_of_stored_ones(normalized, shape, dtype):
    teacher = normal(0, shape, scale=3.0)
    logits = teacher + normal(1, shape, scale=0.01)

    def targets(teacher):
        return jax.nn.softmax(teacher.astype(dtype))

    @jax.grad
    def gradient(logits, targets):
        if normalized:
            return jaxloss.nll_loss(jaxloss.log_softmax(logits), targets)
        return jaxloss.cross_entropy(logits, targets)

    together, made = jax.jit(lambda x, t: (gradient(x, targets(t)), targets(t)))(logits, teacher)
    assert_close(together, jax.jit(gradient)(logits, made), scale=1 / shape[0] / 64)


@each_type
def test_forward_mode_sees_the_logits_that_would_be_stored(dtype):
    x, direction = (11 * normal(0, (64, 200))).astype(dtype), normal(1, (64, 200), dtype)
    labels = np.argmax(np.float32(x * dtype(1.37)), -1)

    def slopes(logits):
        losses = partial(jaxloss.cross_entropy, labels=labels, reduction="none")
        return jax.jvp(losses, (logits,), (direction,))[1]

    together = jax.jit(lambda x: slopes(x * dtype(1.37)))(x)
    assert_close(together, jax.jit(slopes)(x * dtype(1.37)))
