"""Any loss of a row's scores, in one sweep over the head."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

import jax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss._functions.head import head_source
from jaxloss._functions.keywords import RowLossKeywords
from jaxloss._functions.log_probs import scoring_objective
from jaxloss._functions.traced import traced
from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._inputs.labels import add_excluded, add_one_or_several
from jaxloss._inputs.table import read_by
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.row_loss import RowLossCall
from jaxloss._stats import RowScores
from jaxloss_kernels.head import Strategy


@overload
def linear_row_loss(
    function: Callable[[RowScores, Any], Any],
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    data: Any = None,
    *,
    has_aux: Literal[False] = False,
    **options: Unpack[RowLossKeywords],
) -> Array: ...
@overload
def linear_row_loss(
    function: Callable[[RowScores, Any], Any],
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    data: Any = None,
    *,
    has_aux: Literal[True],
    **options: Unpack[RowLossKeywords],
) -> tuple[Array, Any]: ...
@overload
def linear_row_loss(
    function: Callable[[RowScores, Any], Any],
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    data: Any = None,
    *,
    has_aux: bool,
    **options: Unpack[RowLossKeywords],
) -> Array | tuple[Array, Any]: ...
def linear_row_loss(
    function: Callable[[RowScores, Any], Any],
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    data: Any = None,
    *,
    has_aux: bool = False,
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    exclude: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    chunk_size: int | None = None,
    weights: ArrayLike | None = None,
    ignore_index: ArrayLike | None = -100,
    num_classes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, Any]:
    """Your own loss of each row's scores, in the three matmuls of `linear_cross_entropy`.

        log_p = log_softmax(hidden @ head + bias)
        row loss = function(RowScores(log_p[labels], logsumexp, entropy), data)

    >>> def focal(scores, _):
    ...     return -jnp.expm1(scores.log_prob) ** 2 * scores.log_prob
    >>> hidden, head, labels = jnp.ones((3, 8)), jnp.zeros((8, 2)), jnp.array([0, 1, -100])
    >>> print(f"{jaxloss.linear_row_loss(focal, hidden, head, labels):.4f}")
    0.1733

    Args:
        function: Takes one row's `RowScores` and `data`, and returns a scalar. It must be pure.
            Arrays that it closes over get their true gradients.
        hidden: `[..., H]`.
        head: `[H, V]`, or `[V, H]` with `transpose_head`.
        labels: Integer class ids: `[...]`, or `[..., k]` for several in each row. A row whose
            labels are all ignored is dropped.
        data: Any pytree whose leaves start with the rows' shape. They get their true gradients.
        has_aux: Whether `function` returns `(scalar, aux)`, where `aux` is any pytree of arrays.
        bias, exclude, dtype, precision, strategy, chunk_size, weights, ignore_index, num_classes,
            softcap, temperature, reduction, denominator, layout, implementation: As in
            `linear_cross_entropy`.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`. Float64 input gives float64. With
        `has_aux` it is `(loss, aux)`, whose leaves start with the rows' shape and hold zeros in
        dropped rows.
    """
    given = Arguments.projected(hidden, head, bias, transpose_head, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    given.weigh(reduction, denominator, weights=weights)
    add_one_or_several(given, labels, ignore_index)
    add_excluded(given, exclude)
    source = head_source(given, dtype, precision, strategy, chunk_size, head=transpose_head)
    score_type = source.prepared(read_by("source", given.inputs))[1].dtype
    loss, aux, aux_structure = traced(function, data, bool(has_aux), given, score_type)
    objective = scoring_objective(given, "entropy" in loss.scores + aux.scores, scores=True)
    call = RowLossCall((), layout, implementation, objective, source, reduction, loss, aux)
    total, leaves = call.run(given.finished())
    return (total, jax.tree.unflatten(aux_structure, leaves)) if has_aux else total
