"""A workload's contenders as calls that are ready to time, in the way that the case asks for."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.cases import Case
from benchmarks.workloads import Function, Workload

MAPPED_SLICES = 2


class Ready(NamedTuple):
    call: Callable[[], Any]
    temporary_bytes: int | None = None
    compile_seconds: float | None = None


def first(result: Any) -> Any:
    """The differentiated part of a workload's result."""
    return result[0] if isinstance(result, tuple) else result


def with_gradients(function: Function, trained: int) -> Function:
    """Takes the cotangent as its last argument. A scalar's is 1, as under `jax.grad`."""

    def both(*arrays: Array) -> Any:
        *inputs, cotangent = arrays

        def of_trained(*moving: Array) -> Any:
            result = function(*moving, *inputs[trained:])
            return first(result), result

        if not cotangent.ndim:
            (_, result), gradients = jax.value_and_grad(of_trained, range(trained), True)(
                *inputs[:trained]
            )
            return result, gradients
        value, pull, result = jax.vjp(of_trained, *inputs[:trained], has_aux=True)
        return result, pull(cotangent.astype(value.dtype))

    return both


def cotangent_of(workload: Workload) -> Array:
    result = first(jax.eval_shape(workload.contenders["jaxloss"], *workload.arrays))
    if not result.ndim:
        return jnp.ones((), result.dtype)
    return jax.random.normal(jax.random.key(1), result.shape, result.dtype)


def _mapped(function: Function, per_row: tuple[bool, ...]) -> Function:
    def in_slices(*arrays: Array) -> Array:
        sliced = [
            x.reshape(MAPPED_SLICES, -1, *x.shape[1:]) if split else x
            for x, split in zip(arrays, per_row, strict=True)
        ]
        return jax.vmap(function, [0 if split else None for split in per_row])(*sliced).mean()

    return in_slices


def _placed(workload: Workload, explicit: bool) -> list[Array]:
    """Rows split over all devices. jaxloss reads Explicit types; the peers leave it to XLA."""
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(kind,))
    return [
        jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows") if split else jax.P()))
        for x, split in zip(workload.arrays, workload.per_row, strict=True)
    ]


def compiled(function: Function, arrays: list[Any]) -> Ready:
    start = time.perf_counter()
    jitted = jax.jit(function)
    analysis = jitted.lower(*arrays).compile().memory_analysis()
    seconds = time.perf_counter() - start
    return Ready(lambda: jitted(*arrays), analysis.temp_size_in_bytes, seconds)


def prepare(case: Case, workload: Workload, name: str) -> Ready:
    function, arrays = workload.contenders[name], list(workload.arrays)
    if case.mode == "vmap":
        function = _mapped(function, workload.per_row)
    if case.mode == "sharded":
        arrays = _placed(workload, explicit=name == "jaxloss")
    if case.has_gradient:
        function = with_gradients(function, workload.trained)
        arrays.append(cotangent_of(workload))
    if case.mode.startswith("eager"):
        return Ready(lambda: function(*arrays))
    return compiled(function, arrays)


def in_torch(case: Case, workload: Workload, compile_it: bool) -> Ready:
    """On the CPU, in the inputs' type throughout, which is PyTorch's quickest."""
    from jaxloss.selfcheck.torch_peer import FUNCTIONS, tensor, torch, warmed_up

    torch.compiler.reset()
    *tensors, cotangent = map(tensor, (*workload.arrays, cotangent_of(workload)))
    start, trained = time.perf_counter(), workload.trained * case.has_gradient
    call = warmed_up(FUNCTIONS[case.workload], tensors, trained, cotangent, compile_it)
    return Ready(call, compile_seconds=time.perf_counter() - start if compile_it else None)


def floor(case: Case, workload: Workload) -> Ready:
    """One pass that reads the logits and writes the results' bytes, or the head's bare matmuls."""
    if not case.through_head:
        writes = case.has_gradient + ("softmax" in case.workload)
        return compiled(
            lambda x: [x * (2 + i) for i in range(writes)] or x.max(), [workload.arrays[0]]
        )
    # The matmuls alone, at the rate of one whose operands stay in the cache.
    rows, _, classes = case.shape
    rows = round(rows * (1 - case.ignored))
    matmuls = 1 + case.has_gradient * workload.trained + (case.workload == "head_distillation")
    left, right = workload.arrays[0][:1024], workload.arrays[1][:, :1024]
    repeats = max(round(matmuls * rows * classes / (len(left) * right.shape[1])), 1)

    def repeated(left: Array, right: Array) -> Array:
        def step(_: Array, total: Array) -> Array:
            *operands, total = lax.optimization_barrier((left, right, total))
            product = lax.optimization_barrier(jnp.dot(*operands, preferred_element_type="float32"))
            return total + product[0, 0]

        return lax.fori_loop(0, repeats, step, jnp.float32(0))

    return compiled(repeated, [left, right])
