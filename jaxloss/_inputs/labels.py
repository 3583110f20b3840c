"""Checks of labels, which follow those of the weights, and the canonical form of class ids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxloss._inputs import checks as check
from jaxloss._inputs.arguments import Arguments
from jaxloss._inputs.axes import row_shape
from jaxloss._inputs.checks import Checked, on_host
from jaxloss._inputs.table import IGNORED, INVALID

_AS_IDS = "if they are class ids, pass labels.astype(int)"


def add_labels(arguments: Arguments, name: str, labels: Any, ignore_index: Any) -> None:
    """Class ids or dense targets, as their type says, for the held scores called `name`."""
    shape, axes = arguments.shape, arguments.axes
    if arguments.classes == 0:
        raise ValueError(f"{name} must have at least one class, got shape {shape}")
    labels = check.array("labels", labels)
    if labels.dtype == bool and labels.shape == shape:
        labels = labels.astype(arguments.inputs[name].dtype)
    if not check.is_floating(labels):
        add_class_ids(arguments, labels, ignore_index, _mend_for_ids(labels.shape, shape, axes))
        return
    mend = _AS_IDS if labels.shape in (arguments.rows, (*arguments.rows, 1)) else ""
    check.shaped("labels", labels, shape, "floating labels are dense targets, one per logit", mend)
    if on_host(labels) and ((labels < 0).any(axes) & arguments.known_to_count()).any():
        raise ValueError(f"labels as dense targets must not be negative, got {np.nanmin(labels)}")
    arguments.put("targets", labels)


def _mend_for_ids(given: tuple[int, ...], scores: tuple[int, ...], axes: tuple[int, ...]) -> str:
    """What was likely meant by integer labels of the shape `given`, if that is wrong."""
    if given == scores:
        return "for one-hot targets, pass labels.astype(float)"
    for axis in range(len(scores)):
        if given == row_shape(scores, (axis,)):
            return f"if the classes are on axis {axis}, pass axis={axis}"
    if len(axes) == 1 and given == (*scores[: axes[0]], 1, *scores[axes[0] + 1 :]):
        return f"drop the class axis, with labels.squeeze({axes[0]})"
    return ""


def _class_ids(name: str, given: Any) -> Checked:
    ids = check.array(name, given)
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must be integer class ids here, got {ids.dtype}; if they are class ids, pass "
            f"{name}.astype(int)"
        )
    return ids


def _has_axis_more(ids: Checked, arguments: Arguments) -> bool:
    return ids.ndim > 0 and ids.shape[:-1] == arguments.rows


def add_class_ids(arguments: Arguments, labels: Any, ignore_index: Any, mend: str = "") -> None:
    labels = _class_ids("labels", labels)
    check.shaped(
        "labels", labels, arguments.rows, "integer labels are class ids, one per row", mend
    )
    arguments.put("label", _checked_ids(labels, ignore_index, arguments))


def add_one_or_several(arguments: Arguments, labels: Any, ignore_index: Any) -> None:
    """One class id for each row, or a last axis of them."""
    labels = _class_ids("labels", labels)
    if arguments.classes == 0:
        raise ValueError(f"logits must have at least one class, got shape {arguments.shape}")
    if not _has_axis_more(labels, arguments):
        mend = (
            "" if "hidden" in arguments.inputs else _mend_for_ids(labels.shape, arguments.shape, ())
        )
        add_class_ids(
            arguments, labels, ignore_index, mend or "several for each row go on one more axis"
        )
    elif is_symbolic_dim(labels.shape[-1]) or labels.shape[-1] == 0:
        raise ValueError(
            f"labels must have a fixed, positive number of ids for each row, got {labels.shape}"
        )
    else:
        arguments.put("listed", _checked_ids(labels, ignore_index, arguments))


def add_excluded(arguments: Arguments, exclude: Any) -> None:
    if exclude is None:
        return
    ids = _class_ids("exclude", exclude)
    if not _has_axis_more(ids, arguments):
        raise ValueError(
            f"exclude must have the rows' shape {arguments.rows} and one more axis, got "
            f"{ids.shape}; for one class in each row, pass exclude[..., None]"
        )
    classes = arguments.known_classes
    if on_host(ids) and (invalid := ids[(ids >= classes) & arguments.known_to_count(ids)]).size:
        raise ValueError(f"exclude must be negative or lie in [0, {classes}), got {invalid[0]}")
    if ids.shape[-1] != 0:
        # Not so far below 0 that a shard's offset wraps it around.
        arguments.put("exclude", narrowed(ids).clip(min=-1))


def _checked_ids(labels: Checked, ignore_index: Any, arguments: Arguments) -> Checked:
    if ignore_index is not None and type(ignore_index) is not int:
        ignore_index = check.one_integer("ignore_index", ignore_index)
        if not on_host(ignore_index):
            return _with_traced_ignore_index(narrowed(labels), ignore_index)
        ignore_index = int(ignore_index)
    if not on_host(labels):
        return _canonical_on_device(labels, ignore_index)
    label = _canonical(labels, ignore_index, np)
    if is_symbolic_dim(classes := arguments.known_classes):
        return label
    invalid = ((label == INVALID) | (label >= classes)) & arguments.known_to_count(label)
    if invalid.any():
        ignored = "" if ignore_index is None else f" or equal ignore_index ({ignore_index})"
        raise ValueError(f"labels must lie in [0, {classes}){ignored}, got {labels[invalid][0]}")
    return label


def narrowed(ids: Checked, xp: Any = None) -> Checked:
    """int32, saturating where a plain conversion would wrap."""
    xp = xp or (np if on_host(ids) else jnp)
    own, target = np.iinfo(ids.dtype), np.iinfo(np.int32)
    low, high = (ids.dtype.type(x) for x in (max(own.min, target.min), min(own.max, target.max)))
    return xp.clip(ids, low, high).astype(np.int32)


def _canonical(labels: Checked, ignore_index: int | None, xp: Any = jnp) -> Checked:
    label = narrowed(labels, xp)
    label = xp.where(label < 0, np.int32(INVALID), label)
    bounds = np.iinfo(labels.dtype)
    if ignore_index is None or not bounds.min <= ignore_index <= bounds.max:
        return label
    return xp.where(labels == labels.dtype.type(ignore_index), np.int32(IGNORED), label)


_canonical_on_device = jax.jit(_canonical, static_argnums=1)


@jax.jit
def _with_traced_ignore_index(labels: Checked, ignore_index: Checked) -> Checked:
    return jnp.where(labels == narrowed(ignore_index), IGNORED, _canonical(labels, None))
