"""Argument checks, made before any tracing of ours.

Shapes and types are always checked. Values are checked only if they are on the host: a JAX array
is never waited for, and an invalid one turns its rows to NaN later.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim

Checked = Array | np.ndarray
Inputs = dict[str, Any]
"""The canonical form of a call's arrays, by name. What was not given is left out."""

FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))

# For each numeric option: its default, which values are valid, and those in words.
OPTIONS = {
    "label_smoothing": (0, lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "z_loss": (0, lambda x: abs(x) < np.inf, "finite"),
    "softcap": (None, lambda x: (x > 0) & (x < np.inf), "positive and finite"),
    "teacher_softcap": (None, lambda x: (x > 0) & (x < np.inf), "positive and finite"),
    "temperature": (1, lambda x: (x > 0) & (x < np.inf), "positive and finite"),
    "denominator": (None, lambda x: x == x, "a number"),
}


def on_host(value: Any) -> bool:
    return not isinstance(value, Array)


def is_floating(value: Checked) -> bool:
    return value.dtype in FLOATS


def array(name: str, value: Any) -> Checked:
    """A JAX array as it is, and anything else as a NumPy array of numbers."""
    if isinstance(value, Array):
        return value
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    converted = np.asarray(value)
    if converted.dtype.kind in "OUS":
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.80}")
    return converted


def floating(name: str, value: Any) -> Checked:
    checked = array(name, value)
    if not is_floating(checked):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {checked.dtype}"
        )
    return checked


def real(name: str, value: Any, shape: Sequence[int], meaning: str) -> Checked:
    """Booleans, integers or floats of exactly this shape."""
    checked = array(name, value)
    if checked.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got {checked.dtype}")
    return shaped(name, checked, shape, meaning)


def shaped(
    name: str, value: Checked, shape: Sequence[int], meaning: str, mend: str = ""
) -> Checked:
    if value.shape != tuple(shape):
        if not mend and value.shape == (*shape, 1):
            mend = f"drop the last axis, with {name}[..., 0]"
        raise ValueError(
            f"{name} must have shape {tuple(shape)} ({meaning}), got {value.shape}"
            + (mend and f"; {mend}")
        )
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def integer(name: str, value: Any) -> int:
    """A static integer."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, got {value!r}") from None


def class_axes(axis: Any, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`axis` as NumPy reads it, as non-negative axes of the array called `name`."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = [integer("axis", each) for each in (axis if isinstance(axis, tuple | list) else [axis])]
    if not all(-len(shape) <= each < len(shape) for each in axes):
        raise ValueError(f"axis {axis} is out of range for {name} of shape {shape}")
    normalized = tuple(each % len(shape) for each in axes)
    if len(set(normalized)) < len(normalized):
        raise ValueError(f"axis {axis} names an axis twice")
    return normalized


def boolean(name: str, value: Any) -> Checked:
    checked = array(name, value)
    if checked.dtype != bool:
        raise TypeError(f"{name} must be boolean, got {checked.dtype}")
    return checked


def class_mask(where: Any, shape: tuple[int, ...]) -> Inputs:
    if where is None:
        return {}
    mask = boolean("where", where)
    if mask.ndim != len(shape) or any(
        m not in (1, s) for m, s in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"where masks classes and must have shape {shape}, with size-1 axes allowed, got "
            f"{mask.shape}; rows are masked with weights"
        )
    return {"where": mask}


def options(**given: Any) -> Inputs:
    """The numeric options that differ from their defaults, or may."""
    checked = {}
    for name, value in given.items():
        default, is_valid, valid = OPTIONS[name]
        if value is default or (type(value) in (int, float) and value == default):
            continue
        scalar = real(name, value, (), "one number")
        if on_host(scalar) and not is_valid(scalar):
            raise ValueError(f"{name} must be {valid}, got {value}")
        checked[name] = np.float64(scalar) if on_host(scalar) else scalar
    return checked


def class_limit(num_classes: Any, width: int) -> Inputs:
    if num_classes is None:
        return {}
    limit = shaped("num_classes", array("num_classes", num_classes), (), "one number")
    if limit.dtype.kind not in "iu":
        raise TypeError(f"num_classes must be an integer, got {limit.dtype}")
    if not on_host(limit) or is_symbolic_dim(width):
        return {"num_classes": jnp.asarray(limit)}
    if not 0 < limit <= width:
        raise ValueError(f"num_classes must be between 1 and the {width} columns, got {limit}")
    return {"num_classes": limit.astype(np.int32)} if limit < width else {}
