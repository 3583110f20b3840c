"""log_probs and linear_log_probs, of one label or several, and their entropy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import head_giving
from helpers import (
    IGNORED,
    assert_close,
    assert_trees_close,
    check,
    class_ids,
    expect,
    head_inputs,
    logits_inputs,
    normal,
    uniform,
    value_and_gradients,
)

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


def several(rows, classes, k=4):
    """Ids that repeat, with some ignored, and all of the first row's if there is a second."""
    ids = class_ids(7, (*rows, k), classes, ignored=0.3)
    ids[..., -1] = ids[..., 0]
    ids.reshape(-1, k)[:-1][:1] = IGNORED
    return ids


@pytest.mark.smoke
def test_held_logits_with_every_option():
    labels, logits = several((2, 5), 1200), normal(0, (2, 5, 1300), scale=2.0)
    where = (uniform(1, logits.shape) > 0.8) | (labels[..., None] == np.arange(1300)).any(-2)
    logits[~where], logits[..., 1200:], logits[0, 0] = np.nan, np.inf, np.nan
    inputs = {"logits": logits, "labels": labels, "where": where, "num_classes": 1200} | SHAPING
    wrt = ["logits", *SHAPING]
    check("log_probs", wrt, return_entropy=True, **inputs)


def test_several_labels_over_chunks_and_tiles(each_form, tiled):
    inputs = head_inputs((70,), 2305) | {
        "labels": several((70,), 2305, 70),
        "bias": normal(3, 2305),
    }
    inputs["hidden"][0], inputs["labels"][1, :2] = np.nan, (0, 2304)
    check("linear_log_probs", return_entropy=True, chunk_size=32, **inputs)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("log_probs", jnp.bfloat16),
        ("linear_log_probs", np.float16),
        ("linear_log_probs", np.float64),
    ],
)
def test_several_labels_in_other_types(name, dtype, x64):
    inputs = (logits_inputs if name == "log_probs" else head_inputs)((5,), 300, dtype)
    value, _ = check(name, **inputs | {"labels": several((5,), 300)})
    chex.assert_type(value, np.float64 if dtype is np.float64 else np.float32)


@pytest.mark.parametrize(("name", "rows"), [("log_probs", (0,)), ("linear_log_probs", ())])
def test_several_labels_of_a_single_row_and_of_none(name, rows):
    inputs = (logits_inputs if name == "log_probs" else head_inputs)(rows)
    check(name, return_entropy=True, **inputs | {"labels": several(rows, 11)})


@pytest.mark.parametrize(
    "labels", [class_ids(1, (4, 4), 4), several((4, 4), 4)], ids=["one", "several"]
)
def test_the_ids_stay_last_wherever_the_class_axis_is(labels):
    logits, options = normal(0, (4, 4, 4)), {"labels": labels, "return_entropy": True}
    value, gradients, cotangent = value_and_gradients(
        jaxloss.log_probs, ["logits"], options | {"logits": np.moveaxis(logits, -1, 0), "axis": 0}
    )
    expected, pull = expect("log_probs", logits=logits, **options)
    assert_trees_close(value, expected)
    assert_close(np.moveaxis(gradients["logits"], 0, -1), pull(cotangent)["logits"])


@pytest.mark.parametrize("name", ["log_probs", "linear_log_probs"])
def test_a_confident_label_among_several_keeps_its_relative_accuracy(name):
    logits = np.float32([[20, 0, 0], [0, 0, 30], [1e6, 1e6 + 25, 1e6], [0, 25, 1]])
    labels = np.int32([[0, IGNORED, IGNORED], [2, 2, 2], [0, 1, 2], [2, 1, 1]])
    # The unlikely labels weigh as little as a confident teacher gives them.
    cotangent = np.float32([[1, 1, 1], [0.1, 0.7, 0.3], [0, 1, 0], [1e-9, 0.3, 0.6]])
    inputs, wrt = {"logits": logits}, "logits"
    if name == "linear_log_probs":
        inputs, wrt = {"hidden": np.eye(4, dtype=np.float32), "head": logits}, "head"
    inputs["labels"] = labels
    value, gradients, _ = value_and_gradients(getattr(jaxloss, name), [wrt], inputs, cotangent)
    expected, pull = expect(name, **inputs)
    assert_close(value, expected, scale=0)
    assert_close(gradients[wrt], pull(cotangent)[wrt], scale=0)


def test_an_absent_label_is_infinitely_unlikely_and_may_be_masked_afterwards():
    inputs = logits_inputs((2,), 5) | {"labels": np.int32([[1, 3, 0], [4, 2, 2]])}
    inputs["logits"][0, 1], inputs["where"] = -np.inf, np.arange(5)[None] != 2
    expected, pull = expect("log_probs", **inputs)
    for cotangent in (np.float32(expected > -np.inf), np.ones((2, 3), np.float32)):
        value, gradients, _ = value_and_gradients(jaxloss.log_probs, ["logits"], inputs, cotangent)
        assert_close(value, expected)
        assert_close(gradients["logits"], pull(cotangent)["logits"])


def test_a_cotangent_on_an_ignored_entry_is_never_read():
    inputs = logits_inputs() | {"labels": several((6,), 11)}
    cotangent = np.where(inputs["labels"] == IGNORED, np.nan, uniform(1, (6, 4)))
    _, gradients, _ = value_and_gradients(jaxloss.log_probs, ["logits"], inputs, cotangent)
    assert_close(gradients["logits"], expect("log_probs", **inputs)[1](cotangent)["logits"])
