"""linear_log_probs and its entropy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import head_giving
from helpers import IGNORED, assert_close, check, expect, head_inputs, normal

import jaxloss

SHAPING = {"softcap": np.float32(4.0), "temperature": np.float32(0.8)}


@pytest.mark.parametrize("return_entropy", [False, True])
def test_every_option_and_gradient(return_entropy, implementation):
    inputs = head_inputs((2, 5), 1300, ignored=0.3) | {"bias": normal(3, 1300)} | SHAPING
    inputs |= {"head": inputs["head"].T, "labels": np.minimum(inputs["labels"], 1199)}
    options = {"transpose_head": True, "num_classes": 1200, "return_entropy": return_entropy}
    wrt = ["hidden", "head", "bias", *SHAPING]
    check("linear_log_probs", wrt, implementation=implementation, **inputs, **options)


@pytest.mark.parametrize("wrt", [["hidden"], ["hidden", "head"]], ids=["frozen", "trained"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_several_chunks_and_tiles(dtype, wrt, each_tiling):
    inputs = head_inputs((1500,), 2305, dtype, ignored=0.2)
    value, _ = check("linear_log_probs", wrt, return_entropy=True, **inputs)
    chex.assert_type(value, np.float32)


@pytest.mark.smoke
def test_ignored_rows_are_zero_whatever_they_hold():
    inputs = head_inputs()
    inputs["hidden"][1], inputs["labels"] = np.nan, np.int32([0, 5, 2, 10, 4, 4])
    (log_probs, entropy), _ = check(
        "linear_log_probs", return_entropy=True, ignore_index=5, **inputs
    )
    assert log_probs[1] == entropy[1] == 0


def test_the_entropy_alone_is_differentiable_beside_absent_classes():
    inputs = head_inputs() | {"bias": np.float32([-np.inf] + [0] * 10)}
    inputs["labels"] = np.int32([1, 2, 3, IGNORED, 5, 6])

    def entropy(head):
        return jaxloss.linear_log_probs(**inputs | {"head": head}, return_entropy=True)[1].sum()

    _, pull = expect("linear_log_probs", return_entropy=True, **inputs)
    assert_close(jax.jit(jax.grad(entropy))(inputs["head"]), pull((0.0, 1.0))["head"])


def test_confident_rows_keep_their_relative_accuracy(implementation):
    logits = np.float32([[20, 0, 0], [0, 0, 30], [1e6, 1e6 + 1, 1e6], [0, 25, 0]])
    inputs = head_giving(logits) | {"labels": np.int32([0, 2, 1, 0]), "return_entropy": True}
    log_probs, entropy = jaxloss.linear_log_probs(**inputs, implementation=implementation)
    expected, _ = expect("linear_log_probs", **inputs)
    assert_close(log_probs, expected[0], scale=0)
    assert_close(entropy, expected[1])
