"""`dtype` and the precision presets round the matmuls' operands, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_gradients_close,
    check,
    check_top_k,
    expect,
    head_inputs,
    normal,
    teacher_inputs,
    value_and_gradients,
    without,
)
from jax.lax import DotAlgorithmPreset

import jaxloss

ROWS, CLASSES = 40, 301
INPUTS = head_inputs((ROWS,), CLASSES, ignored=0.2) | {"bias": normal(3, CLASSES)}


def assert_not_rounded(gradients, dtype):
    for name, gradient in gradients.items():
        values = np.asarray(gradient)[np.asarray(gradient) != 0]
        with np.errstate(over="ignore"):
            assert (values.astype(dtype).astype(values.dtype) == values).mean() < 0.1, name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear_log_probs", {"strategy": "memory"}),
        ("linear_distillation_loss", teacher_inputs((ROWS,), CLASSES)),
    ],
    ids=["log_probs", "distillation_loss"],
)
def test_float32_inputs_get_float32_gradients(name, options):
    _, gradients = check(name, dtype=jnp.bfloat16, **INPUTS, **options)
    assert_not_rounded(gradients, jnp.bfloat16)


def test_master_weights_beside_narrow_activations(each_form):
    inputs = INPUTS | {"hidden": INPUTS["hidden"].astype(jnp.bfloat16), "dtype": jnp.bfloat16}
    _, gradients = check("linear_cross_entropy", strategy="speed", chunk_size=16, **inputs)
    assert_not_rounded(without(gradients, "hidden"), jnp.bfloat16)


def test_top_k_orders_the_logits_of_rounded_operands():
    check_top_k([], k=5, dtype=jnp.bfloat16, **without(INPUTS, "labels"))


def test_a_wider_type_than_the_inputs(x64):
    loss, _ = check("linear_cross_entropy", ["head"], dtype=np.float64, **INPUTS)
    assert loss.dtype == np.float64


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [(DotAlgorithmPreset.BF16_BF16_F32, jnp.bfloat16), ("F16_F16_F32", np.float16)],
    ids=["bfloat16", "float16"],
)
def test_a_preset_means_its_operand_type(precision, dtype):
    expected, pull = expect("linear_cross_entropy", dtype=dtype, **INPUTS)
    arguments = INPUTS | {"precision": precision}
    # Gradients this small would vanish in float16.
    for cotangent in np.float32([1, 2.0**-30, 2.0**30]):
        loss, gradients, _ = value_and_gradients(
            jaxloss.linear_cross_entropy, ["hidden", "head"], arguments, cotangent
        )
        assert_close(loss, expected)
        assert_gradients_close(gradients, pull(cotangent), INPUTS | {"dtype": dtype})
        assert_not_rounded(gradients, dtype)


def test_a_default_preset_counts_too():
    with jax.default_matmul_precision("BF16_BF16_F32"):
        loss = jaxloss.linear_cross_entropy(**INPUTS)
    assert_close(loss, expect("linear_cross_entropy", dtype=jnp.bfloat16, **INPUTS)[0])
