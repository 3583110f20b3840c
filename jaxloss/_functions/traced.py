"""Checking and tracing a caller's row function, whose `data` and closure become inputs."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxloss._inputs import checks as check
from jaxloss._inputs.arguments import Arguments
from jaxloss._primitives.fingerprint import equations, fingerprint
from jaxloss._primitives.jaxpr_call import pruned
from jaxloss._run.row_function import RowFunction
from jaxloss._stats import RowScores
from jaxloss_kernels.varying import axes_of, vary


def traced(
    function: Callable[..., Any], data: Any, has_aux: bool, given: Arguments, dtype: DTypeLike
) -> tuple[RowFunction, RowFunction, Any]:
    """The functions that give the loss and the leaves of `aux`, and the structure of that.

    What they read is added to `given`. The scores have the type `dtype`.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r:.80}")
    dtype, rank = jax.dtypes.canonicalize_dtype(dtype), len(given.rows)
    leaves, rebuilt = _flattened(data, given.rows)
    entries = given.inputs["listed"].shape[-1:] if "listed" in given.inputs else ()

    # The jaxpr runs inside the call's `shard_map`, so it should name no unmapped axis.
    mesh = jax.sharding.get_abstract_mesh()
    mesh = mesh if mesh.manual_axes else jax.sharding.AbstractMesh((), ())

    def blank(axes: frozenset) -> list[Array]:
        scores = [jnp.zeros(shape, dtype) for shape in (entries, (), ())]
        own = [jnp.zeros(x.shape[rank:], jax.typeof(x).dtype) for x in leaves]
        return vary(scores + own, axes)

    def trace(axes: frozenset) -> Any:
        # A new function each time, since JAX would remember what the caller's one closed over.
        def of_row(*operands: Array) -> tuple[Array, Any]:
            result = function(RowScores(*operands[:3]), rebuilt(operands[3:]))
            loss, aux = _checked_result(result, has_aux)
            return loss.astype(dtype), aux

        return jax.make_jaxpr(of_row, return_shape=True)(
            *jax.make_jaxpr(lambda: blank(axes))().out_avals
        )

    with jax.sharding.use_abstract_mesh(mesh):
        closed, (_, aux) = trace(frozenset())
        # A score that the function makes vary would get a gradient that is summed over devices.
        if axes := axes_of(x.aval for equation in closed.eqns for x in equation.outvars):
            closed, _ = trace(axes)
    if any(equation.primitive.name == "shard_map" for equation in equations(closed)):
        raise ValueError(
            "function opens a shard_map, as a call of this library does on a value that comes from "
            "an Explicit mesh; it runs inside one, so use jax.nn there, or pass that value as data"
        )
    closure = [_checked_closure(x) for x in closed.consts]
    inputs = {f"closure/{index}": _as_numbers(x) for index, x in enumerate(closure)}
    inputs |= {f"data/{index}": x for index, x in enumerate(leaves)}
    names = [*inputs]
    names[len(closure) : len(closure)] = RowScores._fields

    def opened(*operands: Array) -> list[Array]:
        values = [_like(*pair) for pair in zip(operands, closure, strict=False)]
        return jax.core.eval_jaxpr(closed.jaxpr, values, *operands[len(closure) :])

    kinds = [jax.typeof(inputs[name]) for name in names[: len(closure)]]

    def part(used: list[bool]) -> RowFunction:
        # A loss that reads no score still needs one to have a cotangent.
        smaller, remaining = pruned(jaxpr, used, [name == "log_prob" for name in names])
        read = tuple(compress(names, remaining))
        given.inputs |= {name: inputs[name] for name in read if name in inputs}
        return RowFunction(fingerprint(smaller), read, mesh, smaller)

    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr = jax.make_jaxpr(opened)(*kinds, *closed.in_avals)
        is_loss = [index == 0 for index in range(len(jaxpr.out_avals))]
        return part(is_loss), part([not flag for flag in is_loss]), jax.tree.structure(aux)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_numbers(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _like(numbers: Array, original: Any) -> Array:
    """Undoes `_as_numbers`."""
    if not _is_key(original):
        return numbers
    return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(original))


def _flattened(data: Any, rows: tuple[int, ...]) -> tuple[list[Any], Callable[[Any], Any]]:
    """The leaves as numbers, and how to make one row's `data` from its part of them."""
    paths, structure = jax.tree.flatten_with_path(data)
    leaves = []
    for path, leaf in paths:
        name = f"data{jax.tree_util.keystr(path)}"
        leaves.append(leaf := check.array(name, leaf))
        if leaf.shape[: len(rows)] != rows:
            raise ValueError(
                f"{name} must start with the rows' shape {rows}, got {leaf.shape}; broadcast it, "
                "or let the function close over a value that all rows share"
            )

    def rebuilt(own: Any) -> Any:
        return jax.tree.unflatten(structure, map(_like, own, leaves))

    return [_as_numbers(x) for x in leaves], rebuilt


def _checked_result(result: Any, has_aux: bool) -> tuple[Array, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"with has_aux=True, function must return (loss, aux), got {_outline(result)}"
        )
    loss, aux = result if has_aux else (result, None)
    if not isinstance(loss, Array | np.ndarray | np.generic | int | float):
        mend = "; to return (loss, aux), pass has_aux=True" * (is_pair and not has_aux)
        raise TypeError(f"function must return a scalar loss, got {_outline(loss)}{mend}")
    if (loss := jnp.asarray(loss)).ndim:
        raise ValueError(
            f"function must return a scalar loss, got shape {loss.shape}; it is called for one "
            "row, so sum over that row's labels, and pass what differs between rows as data"
        )
    if jnp.iscomplexobj(loss):
        raise TypeError(f"function must return a real loss, got {loss.dtype}")
    return loss, aux


def _outline(result: Any) -> Any:
    return jax.tree.map(lambda x: jax.typeof(x).str_short(), result)


def _checked_closure(x: Any) -> Any:
    if isinstance(x, jax.Ref):
        raise TypeError("function must be pure, but closes over a Ref; close over its value")
    if any((kind := jax.typeof(x)).sharding.spec.partitions):
        raise ValueError(
            f"function closes over a split array, {kind.str_short()}; pass it as data if it has "
            "the rows' axes, or else close over jax.reshard(array, jax.P())"
        )
    return x
