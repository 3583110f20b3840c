"""Checks of labels and of what weighs them, and the canonical form of integer labels."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxloss import _arguments as check
from jaxloss._arguments import Checked, Inputs, on_host
from jaxloss._axes import row_shape

IGNORED = -1
"""In canonical labels. Any other negative value is invalid."""
_NEGATIVE = -2
_AS_IDS = "if they are class ids, pass labels.astype(int)"

Reduction = Literal["none", "sum", "mean"]


def weighting(
    rows: tuple[int, ...],
    width: int,
    weights: Any,
    class_weights: Any,
    reduction: Any,
    denominator: Any,
) -> Inputs:
    check.choice("reduction", reduction, get_args(Reduction))
    if denominator is not None and reduction != "mean":
        raise ValueError(f"denominator needs reduction='mean', got reduction={reduction!r}")
    checked = {}
    if weights is not None:
        checked["weights"] = check.real("weights", weights, rows, "one per row")
    if class_weights is not None:
        checked["class_weights"] = check.real(
            "class_weights", class_weights, (width,), "one per class"
        )
    for name, value in checked.items():
        if reduction == "mean" and denominator is None and on_host(value) and (value < 0).any():
            raise ValueError(
                f"{name} must not be negative in a mean, got {value.min()}; "
                "give a denominator or use reduction='sum'"
            )
    return checked | check.options(denominator=denominator)


def _known_to_count(inputs: Inputs) -> Any:
    """Rows with a weight, as far as can be told without waiting for a device."""
    weights = inputs.get("weights", np.True_)
    return weights != 0 if on_host(weights) else np.False_


def dense_targets(
    labels: Checked, shape: tuple[int, ...], axes: tuple[int, ...], inputs: Inputs
) -> Inputs:
    rows = row_shape(shape, axes)
    mend = _AS_IDS if labels.shape in (rows, (*rows, 1)) else ""
    check.shaped("labels", labels, shape, "floating labels are dense targets, one per logit", mend)
    if on_host(labels) and ((labels < 0).any(axes) & _known_to_count(inputs)).any():
        raise ValueError(f"labels as dense targets must not be negative, got {np.nanmin(labels)}")
    return {"targets": labels}


def mend_for_ids(given: tuple[int, ...], scores: tuple[int, ...], axes: tuple[int, ...]) -> str:
    """What was likely meant by integer labels of the shape `given`, if that is wrong."""
    if given == scores:
        return "for one-hot targets, pass labels.astype(float)"
    for axis in range(len(scores)):
        if given == row_shape(scores, (axis,)):
            return f"if the classes are on axis {axis}, pass axis={axis}"
    if len(axes) == 1 and given == (*scores[: axes[0]], 1, *scores[axes[0] + 1 :]):
        return f"drop the class axis, with labels.squeeze({axes[0]})"
    return ""


def class_ids(
    labels: Checked,
    rows: tuple[int, ...],
    classes: int,
    ignore_index: Any,
    inputs: Inputs,
    mend: str = "",
) -> Inputs:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be integer class ids here, got {labels.dtype}; {_AS_IDS}")
    check.shaped("labels", labels, rows, "integer labels are class ids, one per row", mend)
    if ignore_index is not None and type(ignore_index) is not int:
        ignore_index = check.shaped(
            "ignore_index", check.array("ignore_index", ignore_index), (), "one number"
        )
        if ignore_index.dtype.kind not in "iu":
            raise TypeError(f"ignore_index must be an integer or None, got {ignore_index.dtype}")
        if not on_host(ignore_index):
            return {"label": _with_traced_ignore_index(narrowed(labels), ignore_index)}
        ignore_index = int(ignore_index)
    if not on_host(labels):
        return {"label": _canonical_on_device(labels, ignore_index)}
    label = _canonical(labels, ignore_index, np)
    if is_symbolic_dim(classes):
        return {"label": label}
    if "num_classes" in inputs and on_host(inputs["num_classes"]):
        classes = int(inputs["num_classes"])
    invalid = ((label == _NEGATIVE) | (label >= classes)) & _known_to_count(inputs)
    if invalid.any():
        ignored = "" if ignore_index is None else f" or equal ignore_index ({ignore_index})"
        raise ValueError(f"labels must lie in [0, {classes}){ignored}, got {labels[invalid][0]}")
    return {"label": label}


def narrowed(ids: Checked, xp: Any = None) -> Checked:
    """int32, saturating where a plain conversion would wrap."""
    xp = xp or (np if on_host(ids) else jnp)
    own, target = np.iinfo(ids.dtype), np.iinfo(np.int32)
    low, high = (ids.dtype.type(x) for x in (max(own.min, target.min), min(own.max, target.max)))
    return xp.clip(ids, low, high).astype(np.int32)


def _canonical(labels: Checked, ignore_index: int | None, xp: Any = jnp) -> Checked:
    label = narrowed(labels, xp)
    label = xp.where(label < 0, np.int32(_NEGATIVE), label)
    bounds = np.iinfo(labels.dtype)
    if ignore_index is None or not bounds.min <= ignore_index <= bounds.max:
        return label
    return xp.where(labels == labels.dtype.type(ignore_index), np.int32(IGNORED), label)


_canonical_on_device = jax.jit(_canonical, static_argnums=1)


@jax.jit
def _with_traced_ignore_index(labels: Checked, ignore_index: Checked) -> Checked:
    return jnp.where(labels == narrowed(ignore_index), IGNORED, _canonical(labels, None))
