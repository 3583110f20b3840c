"""Temporary memory of compiled programs at real sizes. Nothing here is run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from programs import residual_sizes, shaped, temporary_bytes

import jaxloss
from jaxloss.selfcheck.peers import head_logits, optax_head_loss

ROWS, FEATURES, CLASSES = 16_384, 768, 50_257
HIDDEN, HEAD = shaped((ROWS, FEATURES), jnp.bfloat16), shaped((FEATURES, CLASSES), jnp.bfloat16)
LABELS = shaped((ROWS,), np.int32)
FLOAT32_HEAD_BYTES = 4 * FEATURES * CLASSES


def training_bytes(loss, *arguments, wrt=(0, 1)):
    return temporary_bytes(jax.value_and_grad(lambda *xs: loss(*xs).mean(), wrt), *arguments)


@pytest.fixture(scope="module")
def optax_bytes():
    return training_bytes(optax_head_loss, HIDDEN, HEAD, LABELS)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1}, {"z_loss": 1e-4, "softcap": 30.0, "num_classes": 50_000}],
    ids=["plain", "smoothed", "capped"],
)
def test_logits_need_no_temporary_of_their_size(dtype, options):
    logits, labels = shaped((2048, CLASSES), dtype), shaped((2048,), np.int32)
    loss = partial(jaxloss.cross_entropy, **options)
    assert training_bytes(loss, logits, labels, wrt=0) < logits.size / 4


def test_statistics_need_no_temporary_of_the_logits_size():
    logits, labels = shaped((2048, 32_000), jnp.bfloat16), shaped((2048,), np.int32)
    step = jax.value_and_grad(partial(jaxloss.cross_entropy, return_stats=True), has_aux=True)
    assert temporary_bytes(step, logits, labels) < logits.size / 4


@pytest.mark.smoke
@pytest.mark.parametrize(("strategy", "saving"), [("auto", 10), ("memory", 40)])
def test_the_head_needs_a_fraction_of_optaxs_memory(strategy, saving, optax_bytes):
    loss = partial(jaxloss.linear_cross_entropy, strategy=strategy)
    assert training_bytes(loss, HIDDEN, HEAD, LABELS) <= optax_bytes / saving


def test_log_probs_and_entropy_never_hold_the_logits(optax_bytes):
    def objective(*arguments):
        return jnp.add(*jaxloss.linear_log_probs(*arguments, return_entropy=True))

    assert training_bytes(objective, HIDDEN, HEAD, LABELS) <= optax_bytes / 10


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_distillation_needs_a_tenth_of_the_unfused_memory(beta):
    def unfused(hidden, head, teacher_hidden, teacher_head):
        teacher = jax.nn.softmax(head_logits(teacher_hidden, teacher_head))
        return optax.kl_divergence(jax.nn.log_softmax(head_logits(hidden, head)), teacher)

    arguments = (HIDDEN, HEAD, HIDDEN, HEAD)
    fused = partial(jaxloss.linear_distillation_loss, beta=beta)
    assert training_bytes(fused, *arguments) <= training_bytes(unfused, *arguments) / 10


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_frozen_head_needs_no_buffer_of_its_size(reduction):
    hidden, head = shaped((512, 4096)), shaped((4096, 128_256))
    loss = partial(jaxloss.linear_cross_entropy, reduction=reduction)
    assert training_bytes(loss, hidden, head, shaped((512,), np.int32), wrt=0) < head.size


def test_the_documented_ways_to_microbatch_hold_few_head_gradients():
    def batches(hidden, labels):
        return hidden.reshape(16, -1, FEATURES), labels.reshape(16, -1)

    def gradient_outside(hidden, head, labels):
        loss = partial(jaxloss.linear_cross_entropy, strategy="memory")
        return jax.lax.map(lambda batch: loss(batch[0], head, batch[1]), batches(hidden, labels))

    def gradient_inside(hidden, head, labels):
        def step(total, batch):
            gradients = jax.grad(jaxloss.linear_cross_entropy, (0, 1))(batch[0], head, batch[1])
            return total + gradients[1], gradients[0]

        return jax.lax.scan(step, jnp.zeros_like(head, np.float32), batches(hidden, labels))

    assert training_bytes(gradient_outside, HIDDEN, HEAD, LABELS) < 3 * FLOAT32_HEAD_BYTES
    assert temporary_bytes(gradient_inside, HIDDEN, HEAD, LABELS) < 3 * FLOAT32_HEAD_BYTES


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_the_backward_pass_keeps_one_full_size_array(name, dtype):
    labels = [np.zeros(64, np.int32)] if name == "cross_entropy" else []
    sizes = residual_sizes(lambda x: getattr(jaxloss, name)(x, *labels), shaped((64, 500), dtype))
    assert [size for size in sizes if size > 500] == [64 * 500]


@pytest.mark.parametrize(
    ("shape", "share"), [((512, 32_000), 0.3), ((16, 21, 16_384), 0.3), ((16, 47, 16_384), 1.2)]
)
def test_the_softmaxs_fallback_takes_one_buffer_at_most(shape, share):
    def with_gradient(x, cotangent):
        value, pull = jax.vjp(partial(jaxloss.softmax, axis=1), x)
        return value, pull(cotangent)

    x = shaped(shape)
    assert temporary_bytes(with_gradient, x, x) < share * 4 * x.size


def test_log_softmax_keeps_its_output_and_not_its_input():
    x = jnp.arange(12.0).reshape(3, 4)
    output, pull = jax.vjp(jaxloss.log_softmax, x)
    (kept,) = (leaf for leaf in jax.tree.leaves(pull) if leaf.size == x.size)
    np.testing.assert_array_equal(kept.reshape(x.shape), output)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_log_softmax_runs_in_place_under_donation(dtype):
    x = shaped((2048, 32_000), dtype)
    memory = jax.jit(jaxloss.log_softmax, donate_argnums=0).lower(x).compile().memory_analysis()
    assert memory.alias_size_in_bytes == x.size * x.dtype.itemsize
    assert memory.temp_size_in_bytes < x.size / 4


@pytest.mark.parametrize("width", [32_700, 32_896])
def test_a_teacher_of_another_width_is_not_copied(width):
    def taken(width):
        arguments = (1024, 256), (256, 32_768), (1024, 2048), (2048, width)
        loss = partial(jaxloss.linear_distillation_loss, num_classes=32_700)
        return training_bytes(loss, *map(shaped, arguments))

    assert taken(width) < 1.1 * taken(32_768)
