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

Checked = Array | np.ndarray

FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))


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


def class_mask(where: Any, shape: tuple[int, ...]) -> Checked:
    mask = boolean("where", where)
    if mask.ndim != len(shape) or any(
        m not in (1, s) for m, s in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"where masks classes and must have shape {shape}, with size-1 axes allowed, got "
            f"{mask.shape}; rows are masked with weights"
        )
    return mask


def one_integer(name: str, value: Any) -> Checked:
    """Which may be traced."""
    checked = shaped(name, array(name, value), (), "one number")
    if checked.dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer or None, got {checked.dtype}")
    return checked
