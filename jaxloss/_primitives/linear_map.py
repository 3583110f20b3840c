"""A linear map with a hand-written transpose, and the other tools that derivative rules need.

`custom_vjp` can run a backward kernel but rules out forward mode. `custom_jvp` allows both modes
but transposes only what JAX can. A `custom_jvp` whose tangent goes through `linear_map` has both.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jax.tree import unflatten

from jaxloss_kernels.varying import zeros_of

Tree = Any
Leaves = Sequence[Array]
FlatMap = Callable[[Leaves, Leaves], Leaves]


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero | ad.Zero)


def zero_tangents(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: zero_from_primal(leaf, symbolic_zeros=True), tree)


def jvp_of_perturbed(function: Callable[..., Tree], primals: Tree, tangents: Tree) -> Tree:
    """`jax.jvp` that leaves zero tangents symbolic: 0 times an infinite slope would be NaN."""
    leaves, structure = jax.tree.flatten(primals)
    given = jax.tree.leaves(tangents, is_leaf=is_zero)
    moving = {index: tangent for index, tangent in enumerate(given) if not is_zero(tangent)}

    def of_moving(values: dict[int, Array]) -> Tree:
        merged = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*unflatten(structure, merged))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))


def vjp_of_given(function: Callable[[Tree], Tree], point: Tree, cotangents: Tree) -> Tree:
    """The gradient at `point`, where None is the cotangent of a result that nothing reads."""

    def read(point: Tree) -> Tree:
        def kept(cotangent: Tree, result: Tree) -> Tree:
            return None if cotangent is None else result

        return jax.tree.map(kept, cotangents, function(point), is_leaf=lambda x: x is None)

    return jax.vjp(read, point)[1](cotangents)[0]


def differentiated_as(plain: Callable[..., Tree], fast: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fast`, with the derivatives of `plain`, which computes the same."""
    function = jax.custom_jvp(fast)

    def rule(primals: Tree, tangents: Tree) -> Tree:
        return function(*primals), jvp_of_perturbed(plain, primals, tangents)[1]

    function.defjvp(rule, symbolic_zeros=True)
    return function


def linear_map(
    pushforward: Callable[[Tree, Tree], Tree],
    pullback: Callable[[Tree, Tree], Tree],
    residuals: Tree,
    tangents: Tree,
    like: Tree,
    opaque: bool = True,
) -> Tree:
    """`pushforward(residuals, tangents)`, a result typed `like`, transposed by `pullback`.

    Reverse mode runs only `pullback(residuals, cotangents)`, with None for a result that nothing
    reads. Forward mode runs `pushforward`, and so do higher orders if the pullback is `opaque` to
    JAX. Neither may close over a traced value.
    """
    (kept, kept_tree), (moving, moving_tree) = map(jax.tree.flatten, (residuals, tangents))
    results, result_tree = jax.tree.flatten(like)

    def flat(function: Callable[[Tree, Tree], Tree], tree: Any) -> FlatMap:
        return lambda a, b: jax.tree.leaves(function(unflatten(kept_tree, a), unflatten(tree, b)))

    forward, backward = flat(pushforward, moving_tree), flat(pullback, result_tree)
    kinds = [jax.typeof(tangent) for tangent in moving]

    def transposed(kept: Leaves, cotangents: Leaves) -> Leaves:
        return vjp_of_given(partial(forward, kept), [*map(zeros_of, kinds)], cotangents)

    out = _linear_map_p.bind(
        *kept,
        *moving,
        pushforward=forward,
        pullback=differentiated_as(transposed, backward) if opaque else backward,
        residuals=len(kept),
        types=tuple(jax.typeof(result) for result in results),
    )
    return unflatten(result_tree, out)


def _apply(*operands: Array, pushforward: FlatMap, residuals: int, **_: Any) -> Leaves:
    return pushforward(operands[:residuals], operands[residuals:])


def _jvp(primals: Leaves, tangents: Leaves, **params: Any) -> Tree:
    return jvp_of_perturbed(lambda *all: _apply(*all, **params), list(primals), list(tangents))


def _transpose(
    cotangents: Leaves, *operands: Any, pullback: FlatMap, residuals: int, **_: Any
) -> list[Any]:
    given: Any = [None if is_zero(cotangent) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    gradients = pullback(list(operands[:residuals]), given)
    wanted = map(ad.is_undefined_primal, operands[residuals:])
    return [None] * residuals + [
        g if want else None for g, want in zip(gradients, wanted, strict=True)
    ]


def _batch(
    batch: Any,
    operands: Leaves,
    axes: Sequence[int | None],
    *,
    pushforward: FlatMap,
    pullback: FlatMap,
    residuals: int,
    types: Sequence[Any],
) -> tuple[Leaves, list[int | None]]:
    if all(axis is None for axis in axes):
        params = {"pushforward": pushforward, "pullback": pullback, "types": types}
        return _linear_map_p.bind(*operands, residuals=residuals, **params), [None] * len(types)
    kept_axes, moving_axes = list(axes[:residuals]), list(axes[residuals:])

    def batched_pushforward(kept: Leaves, tangents: Leaves) -> Leaves:
        return jax.vmap(pushforward, (kept_axes, moving_axes))(list(kept), list(tangents))

    def batched_pullback(kept: Leaves, cotangents: Leaves) -> Leaves:
        gradients = jax.vmap(pullback, (kept_axes, 0))(list(kept), list(cotangents))
        return [
            gradient.sum(0) if axis is None else jnp.moveaxis(gradient, 0, axis)
            for gradient, axis in zip(gradients, moving_axes, strict=True)
        ]

    out = _linear_map_p.bind(
        *operands,
        pushforward=batched_pushforward,
        pullback=batched_pullback,
        residuals=residuals,
        types=tuple(unmapped_aval(batch.size, 0, kind, batch.explicit_mesh_axis) for kind in types),
    )
    return out, [0] * len(out)


_linear_map_p = Primitive("jaxloss_linear_map")
_linear_map_p.multiple_results = True
_linear_map_p.def_impl(_apply)
_linear_map_p.def_abstract_eval(lambda *_, types, **params: types)
mlir.register_lowering(_linear_map_p, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_linear_map_p] = _jvp
ad.primitive_transposes[_linear_map_p] = _transpose
batching.fancy_primitive_batchers[_linear_map_p] = _batch
