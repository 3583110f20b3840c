"""A call of the wrong shape, type or spelling fails while tracing, and names the argument."""

import re

import jax
import numpy as np
import pytest
from helpers import head_inputs, logits_inputs, split_arrays, teacher_inputs, without
from row_functions import curved

import jaxloss

pytestmark = pytest.mark.smoke


def floats(*shape):
    return np.ones(shape, np.float32)


def integers(*shape):
    return np.zeros(shape, np.int32)


def booleans(*shape):
    return np.ones(shape, bool)


# Six rows, eight features and eleven classes.
RIGHT = {
    "softmax": {"x": floats(6, 11)},
    "log_softmax": {"x": floats(6, 11)},
    "cross_entropy": logits_inputs(),
    "nll_loss": {"log_probs": -floats(6, 11), "labels": integers(6)},
    "softmax_cross_entropy": {"logits": floats(6, 11), "labels": floats(6, 11)},
    "safe_softmax_cross_entropy": {"logits": floats(6, 11), "labels": floats(6, 11)},
    "softmax_cross_entropy_with_integer_labels": logits_inputs(),
    "linear_cross_entropy": head_inputs(),
    "log_probs": logits_inputs(),
    "linear_log_probs": head_inputs(),
    "linear_top_k": without(head_inputs(), "labels") | {"k": 3},
    "linear_row_loss": head_inputs() | {"function": curved, "data": floats(6)},
    "distillation_loss": {"logits": floats(6, 11), "teacher_logits": floats(6, 11)},
    "linear_distillation_loss": without(head_inputs(), "labels") | teacher_inputs(),
}

_SOFTMAX = [("axis", 2), ("where", booleans(6, 10)), ("implementation", "triton")]
_DENSE = [("labels", floats(11)), ("labels", floats(1, 11)), ("logits", integers(6, 11))]
_LABELS = [("labels", integers(1)), ("labels", integers(6, 1)), ("labels", booleans(6))]
_SEVERAL = [
    ("labels", x)
    for x in (
        integers(1),
        integers(6, 0),
        integers(3, 6),
        integers(6, 2, 2),
        booleans(6, 2),
        floats(6),
    )
]
_TAUGHT = [
    *_LABELS,
    ("labels", floats(6, 11)),
    ("label_weight", 0.5),
    ("label_weight", floats(11)),
    ("return_stats", True),
]
_REDUCTION = [
    ("weights", floats(1)),
    ("weights", floats(6, 11)),
    ("reduction", "average"),
    ("denominator", floats(6)),
]
_CLASSES = [
    ("num_classes", 12),
    ("num_classes", 0),
    ("num_classes", 2.5),
    ("temperature", floats(11)),
    ("temperature", floats(6, 1)),
    ("implementation", "triton"),
    ("layout", "data"),
]
_OPTIONS = [
    ("class_weights", floats(10)),
    ("ignore_index", 0.5),
    ("label_smoothing", floats(2)),
    ("z_loss", "small"),
    ("softcap", floats(6, 11)),
]
_HEAD = [
    ("hidden", integers(6, 8)),
    ("hidden", floats()),
    ("head", floats(11, 8)),
    ("head", floats(8)),
    ("head", floats(2, 8, 11)),
    ("bias", floats(10)),
    ("bias", floats(6, 11)),
    ("exclude", integers(6)),
    ("exclude", integers(1, 2)),
    ("exclude", booleans(6, 11)),
    ("dtype", np.int8),
    ("dtype", "half precision"),
    ("strategy", "fast"),
    ("chunk_size", 0),
    ("chunk_size", 2.5),
    ("chunk_size", integers()),
]
WRONG = {
    "softmax": _SOFTMAX,
    "log_softmax": _SOFTMAX,
    "cross_entropy": [
        *_DENSE,
        *_LABELS,
        *_REDUCTION,
        *_CLASSES,
        *_OPTIONS,
        ("labels", floats(6)),
        ("labels", integers(6, 11)),
        ("logits", floats()),
        ("logits", floats(6, 0)),
        ("axis", -3),
        ("where", booleans(11)),
        ("where", booleans(6)),
        ("where", booleans(6, 10)),
        ("where", floats(6, 11)),
    ],
    "nll_loss": [*_LABELS, *_REDUCTION, ("log_probs", integers(6, 11)), ("axis", 2)],
    "softmax_cross_entropy": _DENSE,
    "safe_softmax_cross_entropy": _DENSE,
    "softmax_cross_entropy_with_integer_labels": [*_LABELS, ("labels", floats(6, 11)), ("axis", 2)],
    "linear_cross_entropy": [
        *_HEAD,
        *_LABELS,
        *_REDUCTION,
        *_CLASSES,
        *_OPTIONS,
        ("labels", floats(6, 11)),
    ],
    "log_probs": [
        *_SEVERAL,
        *_CLASSES,
        ("logits", floats(6, 0)),
        ("axis", 2),
        ("where", booleans(11)),
    ],
    "linear_log_probs": [*_HEAD, *_SEVERAL, *_CLASSES],
    "linear_top_k": [*_HEAD, *_CLASSES, ("k", 0), ("k", 12), ("k", 2.0), ("k", integers())],
    "linear_row_loss": [*_HEAD, *_SEVERAL, *_CLASSES, *_REDUCTION],
    "distillation_loss": [
        *_TAUGHT,
        *_REDUCTION,
        *_CLASSES,
        ("teacher_logits", floats(6, 12)),
        ("teacher_logits", floats(1, 11)),
        ("beta", 1.5),
        ("beta", -0.1),
    ],
    "linear_distillation_loss": [
        *_HEAD,
        *_REDUCTION,
        ("teacher_head", floats(5, 12)),
        ("teacher_head", floats(4, 11)),
        ("teacher_hidden", floats(7, 5)),
        ("teacher_bias", floats(12)),
        *_TAUGHT,
    ],
}


def trace(name, **changed):
    arrays, static = split_arrays(RIGHT[name] | changed)
    return jax.eval_shape(lambda arrays: getattr(jaxloss, name)(**arrays, **static), arrays)


def describe(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else None


@pytest.mark.parametrize("name", RIGHT)
def test_the_unchanged_call_is_right(name):
    assert jax.tree.leaves(trace(name))[0].dtype == np.float32


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [(name, *change) for name, changes in WRONG.items() for change in changes],
    ids=describe,
)
def test_the_error_names_the_argument(name, argument, value):
    with pytest.raises((ValueError, TypeError), match=rf"\b{argument}\b") as raised:
        trace(name, **{argument: value})
    raiser = raised.traceback[-1].frame.f_globals["__name__"]
    assert raiser.startswith("jaxloss"), "the error is JAX's own, which knows no argument names"


def test_a_shape_error_says_what_came_and_what_fits():
    with pytest.raises(ValueError, match=r"(?=.*\(4,\))(?=.*\(6,\))"):
        trace("cross_entropy", labels=integers(4))


def test_a_spelling_error_lists_the_choices():
    with pytest.raises(ValueError, match=r"(?=.*average)(?=.*none)(?=.*sum)(?=.*mean)"):
        trace("cross_entropy", reduction="average")


def test_a_head_the_wrong_way_round_points_to_transpose_head():
    with pytest.raises(ValueError, match="transpose_head"):
        trace("linear_cross_entropy", head=floats(11, 8))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_denominator_without_a_mean_is_not_silently_unused(reduction):
    with pytest.raises(ValueError, match="denominator"):
        trace("cross_entropy", reduction=reduction, denominator=3)


def test_k_counts_no_padding():
    with pytest.raises(ValueError, match=r"k must.* 2 classes, got 3"):
        trace("linear_top_k", num_classes=2)


def test_a_narrower_teacher_must_hold_every_class():
    with pytest.raises(ValueError, match=r"num_classes.* 9 columns of teacher_logits, got 10"):
        trace("distillation_loss", teacher_logits=floats(6, 9), num_classes=10)


def test_beta_must_be_static():
    with pytest.raises((ValueError, TypeError), match="beta"):
        trace("distillation_loss", beta=np.float32(0.5))


def test_pallas_does_not_fall_back_on_a_cpu():
    with pytest.raises(ValueError, match=r"pallas.*GPU"):
        jaxloss.cross_entropy(**logits_inputs(), implementation="pallas")


def test_a_kernel_refuses_float64(interpreter, x64):
    with pytest.raises((ValueError, TypeError), match="float64"):
        jaxloss.cross_entropy(**logits_inputs(dtype=np.float64), implementation=interpreter)


@pytest.mark.parametrize(
    ("name", "changed", "mend"),
    [
        ("cross_entropy", {"labels": integers(6, 1)}, "labels.squeeze(1)"),
        ("linear_cross_entropy", {"labels": integers(6, 1)}, "labels[..., 0]"),
        ("cross_entropy", {"labels": floats(6)}, "labels.astype(int)"),
        ("cross_entropy", {"labels": floats(6, 1)}, "labels.astype(int)"),
        ("linear_top_k", {"exclude": integers(6)}, "exclude[..., None]"),
        ("linear_distillation_loss", {"teacher_head": floats(5, 12)}, "pass num_classes"),
        ("log_probs", {"logits": floats(2, 5, 4, 3), "labels": integers(2, 4, 3)}, "axis=1"),
        ("linear_log_probs", {"labels": floats(6)}, "labels.astype(int)"),
        ("softmax_cross_entropy_with_integer_labels", {"labels": floats(6)}, "labels.astype(int)"),
        ("cross_entropy", {"labels": integers(6, 11)}, "labels.astype(float)"),
        ("cross_entropy", {"logits": floats(2, 5, 4, 3), "labels": integers(2, 4, 3)}, "axis=1"),
        ("nll_loss", {"log_probs": floats(2, 5, 4), "labels": integers(2, 4)}, "axis=1"),
    ],
)
def test_a_common_slip_is_told_its_mend(name, changed, mend):
    with pytest.raises((ValueError, TypeError), match=re.escape(mend)):
        trace(name, **changed)
