"""The derivative rule of every loss's rows, on logits or through the head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxloss._inputs.table import described, is_shared
from jaxloss._layout.distribute import mesh_around
from jaxloss._layout.observed import TracedHead
from jaxloss._primitives.linear_map import is_zero, linear_map, zero_tangents
from jaxloss._run.backends import Dispatch
from jaxloss._run.partition import on_flat_rows
from jaxloss._run.row_function import RowFunction
from jaxloss._run.weights import weigh
from jaxloss_kernels.arithmetic.objective import Measured, Objective
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.source import Arrays, Job, Names, Seeds, Source
from jaxloss_kernels.tiles import Row


@dataclass(frozen=True)
class Pipeline:
    """An objective, where its logits come from, and what runs it."""

    objective: Objective
    source: Source
    dispatch: Dispatch
    function: RowFunction | None = None  # makes the loss from the objective's outputs

    def read(self, outputs: Row) -> Row:
        """Those that the loss follows from."""
        return {
            name: outputs[name] for name in (self.function.scores if self.function else ["loss"])
        }

    def losses(self, outputs: Row, row: Row, outer: Arrays) -> Array:
        if self.function is None:
            return outputs["loss"]
        counted = row["counted"] != 0
        return jnp.where(counted, self.function(outputs, counted, outer)[0], 0)

    def weighted_losses(self, outputs: Row, row: Row, outer: Arrays) -> Array:
        return weigh(self.losses(outputs, row, outer), outer["weights"], outer["weights"] == 0)

    def measure_ahead(self, job: Job, outer: Arrays, wanted: Names) -> tuple[Measured, Arrays]:
        """With the gradients of the sum of the weighted losses."""
        shared = {name: x for name, x in outer.items() if is_shared(name)}

        def cotangents(outputs: Row, row: Row, rows: Arrays) -> Row:
            weighted = partial(self.weighted_losses, row=row, outer=shared | rows)
            return jax.grad(lambda read: weighted(read).sum())(self.read(outputs))

        rows = {name: x for name, x in outer.items() if name not in shared}
        seeds = Seeds(rows, cotangents if self.function else None)
        return self.source.measure_ahead(job, seeds, wanted)

    def _pass(self, method: Callable[..., Any], held: bool, engine: Engine, *operands: Any) -> Any:
        def of(arrays: Arrays, row: Row, *rest: Any) -> Any:
            return method(Job(engine, self.objective, arrays, row), *rest)

        # Merging row axes that the compiler has split would gather them.
        flat = self.source.tiled and (held or not engine.automatic or self.source.chunk_size)
        return on_flat_rows(of, *operands) if flat else of(*operands)

    def run(
        self, method: Callable[..., Any], arrays: Arrays, row: Row, *rest: Any, held: bool = False
    ) -> Any:
        """A method of the source, on the program's back end.

        With `held`, it writes or reads the logits' gradient. The order of its rows follows the
        chunks, so such a pass is left for the compiler to split.
        """
        head = None
        if self.source.tiled and not held:
            shapes = arrays["hidden"].shape, arrays["head"].shape
            head = TracedHead(
                mesh_around(arrays), *shapes, self.source.transposed, self.source.dtype
            )
        return self.dispatch(partial(self._pass, method, held), (arrays, row), rest, head)

    def plain_outputs(self, arrays: Arrays, row: Row, moved: Arrays) -> Row:
        """For the derivatives that have no hand-written rule. `moved` replaces some inputs."""
        arrays, row = (
            {name: moved.get(name, x) for name, x in each.items()} for each in (arrays, row)
        )
        return self._pass(self.source.plain_outputs, False, self.dispatch.plain, arrays, row)

    def held_for(self, arrays: Arrays, wanted: Names) -> Names:
        """The gradients to make ahead. On Auto axes a device's rows are not known yet, nor held."""
        return wanted if self.dispatch.shards.automatic else self.source.held_for(arrays, wanted)

    def gradients(
        self, wanted: Names, arrays: Arrays, row: Row, measured: Measured, cotangents: Row
    ) -> Arrays:
        given = {name: x for name, x in cotangents.items() if x is not None}
        pullback = partial(self.source.pullback, wanted=wanted)
        backward = replace(self, dispatch=self.dispatch.backward)
        return self.totalled(backward.run(pullback, arrays, row, measured, given), row)

    def totalled(self, gradients: Arrays, row: Row) -> Arrays:
        """Sums the parts that rows and class shards have in the gradients of options."""
        options = {
            name: x if row[name].ndim else x.sum() for name, x in gradients.items() if name in row
        }
        return gradients | self.dispatch.shards.sum_over_classes(options)


def perturbed(tangents: Arrays) -> Arrays:
    return {name: tangent for name, tangent in tangents.items() if not is_zero(tangent)}


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def row_outputs(
    pipeline: Pipeline,
    ahead: Names,
    arrays: Arrays,
    row: Row,
    outer: Arrays | None,
    known: Measured | None,
) -> tuple[Row, Measured, Arrays]:
    """The objective's outputs, its measurements, and the gradients that are wanted `ahead`.

    Only the outputs are differentiable. Their backward pass keeps the inputs and the measurements,
    and makes the logits' gradient anew. Measurements that are `known` are not taken again.
    """
    source, found = pipeline.source, {}
    if ahead:
        measured, found = pipeline.run(
            partial(pipeline.measure_ahead, wanted=ahead),
            arrays,
            row,
            outer,
            held="logits" in ahead,
        )
    else:
        measured = known or pipeline.run(source.measure, arrays, row)
    return pipeline.objective.outputs(measured, row), measured, found


def _saveable(x: Array) -> Array:
    """By name, or as the result of a matmul, which it stands for. XLA drops this product with 1."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = lax.dot_general(x, jnp.ones((), x.dtype), (((), ()), ((), ())), lax.Precision.HIGHEST)
    return checkpoint_name(x, "jaxloss_row_statistics")


def for_backward(pipeline: Pipeline, *operands: Any) -> tuple[Row, Measured, Arrays]:
    """`row_outputs`, in a form that a policy of `jax.checkpoint` can save, sparing a matmul."""
    outputs, measured, found = row_outputs(pipeline, *operands)
    if pipeline.source.tiled:
        outputs, measured = jax.tree.map(_saveable, (outputs, measured))
    return outputs, measured, found


@partial(row_outputs.defjvp, symbolic_zeros=True)
def _row_outputs_jvp(pipeline: Pipeline, ahead: Names, primals: Any, tangents: Any) -> Any:
    outputs, measured, found = for_backward(pipeline, ahead, *primals)
    arrays, row, *_ = primals
    moving = perturbed(tangents[0] | tangents[1])
    trained = {name: x for name, x in moving.items() if described(name).gradient == "rule"}
    wanted = frozenset(trained)

    def pushforward(kept: Any, tangents: Arrays) -> Row:
        arrays, row, _ = kept
        point = {name: (arrays | row)[name] for name in tangents}
        return jax.jvp(partial(pipeline.plain_outputs, arrays, row), (point,), (tangents,))[1]

    def pullback(kept: Any, cotangents: Row) -> Arrays:
        arrays, row, measured = kept
        return pipeline.gradients(wanted, arrays, row, measured, cotangents)

    kept, parts = (arrays, row, measured), []
    if trained:
        parts.append(linear_map(pushforward, pullback, kept, trained, outputs))
    # Dense targets and the other options are rarely learned, so JAX differentiates those itself.
    if others := {name: x for name, x in moving.items() if name not in trained}:
        point = {name: (arrays | row)[name] for name in others}
        plain = partial(jax.checkpoint(pipeline.plain_outputs), arrays, row)
        parts.append(jax.jvp(plain, (point,), (others,))[1])
    tangent = jax.tree.map(lambda *x: sum(x[1:], x[0]), *parts) if parts else zero_tangents(outputs)
    return (outputs, measured, found), (tangent, *zero_tangents((measured, found)))


@jax.custom_jvp
def may_count(weights: Array) -> Array:
    """Which rows must be computed: those with a weight, or all if the weights are learned."""
    return weights != 0


@partial(may_count.defjvp, symbolic_zeros=True)
def _may_count_jvp(primals: Any, tangents: Any) -> Any:
    # Made from the weights, so that under vmap it is batched as the primal result is.
    everything = (primals[0] != 0) | True
    return everything, zero_tangents(everything)
