"""Measures of a compiled program that do not depend on a clock."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core


def shaped(shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def residual_sizes(function, *arguments):
    """The number of elements of each array that the backward pass keeps."""
    pull = jax.eval_shape(lambda *arguments: jax.vjp(function, *arguments)[1], *arguments)
    return [leaf.size for leaf in jax.tree.leaves(pull)]


def _work(equation):
    """The multiplications of a matmul, or the elements of an elementwise operation."""
    size = equation.outvars[0].aval.size
    if equation.primitive.name != "dot_general":
        return size
    (contracted, _), _ = equation.params["dimension_numbers"]
    if not contracted:
        return 0  # a product with a scalar, which XLA does not run as a matmul
    return size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)


def _reporting(equation, report):
    """The same equation, with a callback that runs if and only if its result is computed."""

    def called(_):
        report(_work(equation))
        return np.True_

    @jax.jit
    def reported(*operands):
        result = equation.primitive.bind(*operands, **equation.params)
        one = jax.pure_callback(called, shaped((), bool), result.ravel()[:1])
        return jnp.where(one, result, 0)

    (call,) = jax.make_jaxpr(reported)(*(variable.aval for variable in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _instrument(node, primitive, report):
    if isinstance(node, core.Jaxpr):
        equations = [
            _reporting(equation, report)
            if equation.primitive.name == primitive
            else equation.replace(params=_instrument(equation.params, primitive, report))
            for equation in node.eqns
        ]
        return node.replace(eqns=equations)
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_instrument(node.jaxpr, primitive, report))
    if type(node) is dict:
        return {key: _instrument(value, primitive, report) for key, value in node.items()}
    if type(node) is tuple:
        return tuple(_instrument(value, primitive, report) for value in node)
    return node


def work_meter(primitive, function, *example):
    """Compiles `function` once. The result runs it and returns the work that `primitive` did.

    Unlike XLA's cost analysis, this counts every trip of a loop and only the branches taken.
    """
    amounts = []
    program = _instrument(jax.make_jaxpr(function)(*example), primitive, amounts.append)
    compiled = jax.jit(core.jaxpr_as_fun(program))

    def measure(*arguments):
        amounts.clear()
        jax.block_until_ready(compiled(*jax.tree.leaves(arguments)))
        return sum(amounts)

    return measure


def work(primitive, function, *arguments):
    return work_meter(primitive, function, *arguments)(*arguments)
