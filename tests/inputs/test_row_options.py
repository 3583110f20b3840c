"""`temperature`, `label_smoothing`, `z_loss` and `label_weight` with the rows' shape."""

import jax
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    assert_trees_close,
    check,
    expect,
    head_inputs,
    logits_inputs,
    normal,
    teacher_inputs,
    uniform,
)
from layouts import Place

import jaxloss


def row_options(rows):
    """Some rows have the default, beside which the arithmetic may take a shortcut."""
    own = uniform(1, rows) > 0.8
    return {
        "temperature": np.where(own, uniform(2, rows), 1),
        "label_smoothing": own * uniform(3, rows, 0, 1),
        "z_loss": own * uniform(4, rows, 0, 0.1),
    }


def spoiled(options, dropped):
    junk = np.resize(np.float32([np.nan, np.inf, 0, -1, -np.inf]), dropped.shape)
    return {name: np.where(dropped, junk, x) for name, x in options.items()}


@pytest.mark.smoke
def test_logits_with_junk_in_dropped_rows(implementation):
    inputs = logits_inputs((4, 5), 300, ignored=0.3)
    inputs["weights"] = uniform(5, (4, 5)) * (np.arange(4) != 1)[:, None]
    dropped = (inputs["labels"] == IGNORED) | (inputs["weights"] == 0)
    inputs |= spoiled(row_options((4, 5)), dropped)
    check("cross_entropy", ["logits", "temperature"], implementation=implementation, **inputs)


def test_options_follow_their_rows_when_a_head_skips_others(each_form):
    inputs = head_inputs((3, 50), 301, ignored=0.5)
    inputs |= spoiled(row_options((3, 50)), inputs["labels"] == IGNORED)
    check("linear_cross_entropy", ["hidden", "head", "temperature"], chunk_size=32, **inputs)


def test_distillation_with_junk_in_dropped_rows():
    inputs = head_inputs((40,), 301, ignored=0.4) | teacher_inputs((40,), 301)
    options = {"temperature": uniform(1, 40), "label_weight": np.maximum(normal(2, 40), 0)}
    inputs |= spoiled(options, inputs["labels"] == IGNORED)
    check("linear_distillation_loss", ["head", *options], beta=0.3, chunk_size=16, **inputs)


def test_a_class_axis_between_those_of_the_rows():
    inputs = logits_inputs((4, 4), 4) | row_options((4, 4)) | {"reduction": "none"}
    losses = jaxloss.cross_entropy(**inputs | {"logits": inputs["logits"].swapaxes(1, 2)}, axis=1)
    assert_close(losses, expect("cross_entropy", **inputs)[0])


def test_options_are_split_with_their_rows():
    inputs = head_inputs((4, 3), 24, ignored=0.2) | row_options((4, 3))
    Place("explicit").check("linear_cross_entropy", ["hidden", "head", "temperature"], **inputs)


def test_a_row_without_smoothing_keeps_its_small_loss():
    inputs = {"logits": np.float32([[25, 0, 0]] * 2), "labels": np.int32([0, 0])}
    inputs |= {"label_smoothing": np.float32([0, 0.1]), "z_loss": np.float32([0, 0.1])}
    losses, gradients = check("cross_entropy", reduction="none", **inputs)
    assert_close(losses, expect("cross_entropy", reduction="none", **inputs)[0], scale=0)
    assert_close(gradients["logits"][0, 0], -2 * gradients["logits"][0, 1], scale=0)


@pytest.mark.parametrize("option", ["temperature", "label_weight"])
def test_a_row_that_is_masked_afterwards_may_hold_nan(option):
    logits, labels = logits_inputs((2,), 3).values()

    @jax.jit
    def derivatives(values):
        def first_loss(x):
            options = {"labels": labels, "reduction": "none", option: values}
            return jaxloss.distillation_loss(x, logits[::-1], **options)[0]

        gradient = jax.grad(first_loss)
        return gradient(logits), jax.jvp(gradient, (logits,), (logits**2,))[1]

    assert_trees_close(derivatives(np.float32([2, np.nan])), derivatives(np.float32([2, 1])))
