"""Hard rows among ordinary ones, in batches large enough for a back end to try shortcuts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, assert_close, class_ids, expect, normal, value_and_gradients

import jaxloss

ROWS, CLASSES = 40, 2305
LABEL, OTHER = 7, 2300
# What the first row holds: at its label, at one other class, and added to the rest.
HARD_ROWS = [
    (0, 0, 0),
    (40, 0, 0),
    (0, 30, 0),
    (0, 70, 0),
    (0, 200, 0),
    (-80, -80, -80),
    (-200, -200, -200),
    (1e8, 1e8, 1e8),
    (-np.inf, 0, 0),
    (0, -np.inf, -np.inf),
    (0, np.inf, 0),
    (0, np.nan, 0),
]

each_axis = pytest.mark.parametrize("axis", [-1, 0])
each_type = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])


def batches(dtype):
    for at_label, at_other, offset in HARD_ROWS:
        logits = normal(0, (ROWS, CLASSES))
        logits[0] += offset
        logits[0, [LABEL, OTHER]] = at_label, at_other
        yield logits.astype(dtype)


def check_rows(name, wrt, axis, gradient_scale=None, **arguments):
    """Each row's value is accurate by itself, and its gradient relative to that row's largest."""
    moved = {k: np.moveaxis(x, -1, axis) if np.ndim(x) == 2 else x for k, x in arguments.items()}
    results = value_and_gradients(getattr(jaxloss, name), [wrt], moved | {"axis": axis})
    value, gradient, cotangent = (
        np.moveaxis(x, axis, -1) for x in (results[0], results[1][wrt], results[2])
    )
    expected, pull = expect(name, **arguments)
    assert_close(value, expected, scale=0)
    for row, expected_row in zip(gradient[:3], pull(cotangent)[wrt][:3], strict=True):
        assert_close(row, expected_row, scale=gradient_scale)


@each_axis
@each_type
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 1e-3}], ids=str)
def test_cross_entropy(options, dense, dtype, axis):
    labels = class_ids(1, ROWS, CLASSES)
    labels[:2] = LABEL, IGNORED
    if dense:
        labels = np.float32(labels[:, None] == np.arange(CLASSES))
    for logits in batches(dtype):
        logits[1] = np.nan
        arguments = {"logits": logits, "labels": labels, "reduction": "none"}
        check_rows("cross_entropy", "logits", axis, **arguments, **options)


@each_axis
@each_type
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, dtype, axis):
    for logits in batches(dtype):
        # A probability that has rounded to 1 has a gradient that is only right in absolute terms.
        check_rows(name, "x", axis, 0.01 if name == "softmax" else None, x=logits)


@each_axis
@each_type
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_nan_cotangent_on_an_absent_class_is_ignored(name, dtype, axis):
    x, cotangent = (normal(seed, (ROWS, CLASSES), dtype) for seed in (0, 1))
    x[3, OTHER], cotangent[3, OTHER] = -np.inf, 0
    expected = expect(name, x=x)[1](cotangent)["x"]
    cotangent[3, OTHER] = np.nan
    _, pull = jax.vjp(lambda x: getattr(jaxloss, name)(x, axis), jnp.moveaxis(x, -1, axis))
    assert_close(jnp.moveaxis(pull(jnp.moveaxis(cotangent, -1, axis))[0], axis, -1), expected)
