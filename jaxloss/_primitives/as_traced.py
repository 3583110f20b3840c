"""Running a function that was traced outside a `shard_map` inside one.

A jaxpr holds the mesh and the varying axes that it was traced with, and cannot be evaluated with
others. This primitive keeps it, and all that is derived from it, on its own types.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun, unmapped_aval
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxloss._primitives.jaxpr_call import call_primitive
from jaxloss._primitives.linear_map import Tree
from jaxloss._primitives.with_rules import Named, pulled_back, pushed_forward, with_rules
from jaxloss_kernels.varying import axes_of, vary, varying_axes


def as_traced(mesh: AbstractMesh, function: Callable[..., Tree], kinds: Tree, given: Tree) -> Tree:
    """`function(*given)`, where `function` takes only the abstract values `kinds`, under `mesh`."""
    leaves, structure = jax.tree.flatten(given)
    own = dict(enumerate(jax.tree.leaves(kinds)))
    further = varying_axes(leaves) - axes_of(own.values())
    if not further and jax.sharding.get_abstract_mesh() == mesh:
        return function(*given)

    def flat(inputs: Named) -> Tree:
        return function(*jax.tree.unflatten(structure, inputs.values()))

    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr, like = jax.make_jaxpr(flat, return_shape=True)(own)
    results = jax.tree.unflatten(jax.tree.structure(like), jaxpr.out_avals)

    def forward(inputs: Named) -> Tree:
        found = _as_traced_p.bind(*inputs.values(), jaxpr=jaxpr, mesh=mesh)
        return jax.tree.unflatten(jax.tree.structure(like), found)

    def pushforward(inputs: Named, tangents: Named) -> Tree:
        kinds = own, {index: own[index] for index in tangents}
        return as_traced(mesh, partial(pushed_forward, flat), kinds, (inputs, tangents))

    def pullback(names: list[int], inputs: Named, cotangents: Tree) -> Named:
        read = jax.tree.map(
            lambda x, kind: None if x is None else kind,
            cotangents,
            results,
            is_leaf=lambda x: x is None,
        )
        return as_traced(mesh, partial(pulled_back, flat, names), (own, read), (inputs, cotangents))

    ruled = with_rules(forward, pushforward, pullback, opaque=False)
    return ruled(dict(enumerate(vary(leaves, further))))


def _result_types(*operands: Any, jaxpr: Any, mesh: AbstractMesh) -> Any:
    further = axes_of(operands) - axes_of(jaxpr.in_avals)
    whole = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())

    def here(kind: Any) -> Any:
        manual = kind.manual_axis_type
        return kind.update(
            sharding=whole, manual_axis_type=manual.update(varying=manual.varying | further)
        )

    return [here(kind) for kind in jaxpr.out_avals], jaxpr.effects


def _on_no_mesh(node: Any) -> Any:
    """Values from an Explicit mesh would each be constrained, over axes that are now mapped."""
    if type(node) in (tuple, list):
        return type(node)(map(_on_no_mesh, node))
    if isinstance(node, Jaxpr):

        @cache
        def renamed(variable: Var) -> Var:
            return type(variable)(variable.aval.update(sharding=None))

        def each(variables: Sequence[Any]) -> list[Any]:
            return [renamed(x) if isinstance(x, Var) else x for x in variables]

        def of_equation(equation: Any) -> Any:
            params = {name: _on_no_mesh(x) for name, x in equation.params.items()}
            variables = {name: each(getattr(equation, name)) for name in ("invars", "outvars")}
            return equation.replace(**variables, params=params)

        variables = {name: each(getattr(node, name)) for name in ("constvars", "invars", "outvars")}
        return node.replace(eqns=[*map(of_equation, node.eqns)], **variables)
    return node.replace(jaxpr=_on_no_mesh(node.jaxpr)) if isinstance(node, ClosedJaxpr) else node


def _lower(context: Any, *operands: Any, jaxpr: Any, mesh: AbstractMesh) -> Any:
    jaxpr = jaxpr if mesh.manual_axes else _on_no_mesh(jaxpr)
    own = context.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(own, *operands)


def _batch(
    batch: Any, operands: Sequence[Array], axes: Sequence[Any], *, jaxpr: Any, mesh: AbstractMesh
) -> Any:
    if all(axis is None for axis in axes):
        return _as_traced_p.bind(*operands, jaxpr=jaxpr, mesh=mesh), [None] * len(jaxpr.out_avals)
    with jax.sharding.use_abstract_mesh(mesh):
        kinds = [
            unmapped_aval(batch.size, *each) for each in zip(axes, jaxpr.in_avals, strict=True)
        ]
        jaxpr = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)))(*kinds)
    results = _as_traced_p.bind(*operands, jaxpr=jaxpr, mesh=mesh)
    if batch.explicit_mesh_axis:
        results = jax.reshard(results, PartitionSpec(batch.explicit_mesh_axis))
    return results, [0] * len(results)


_as_traced_p = call_primitive("jaxloss_as_traced")
_as_traced_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_as_traced_p, _lower)
batching.fancy_primitive_batchers[_as_traced_p] = _batch
