"""The log-probabilities of labels, one or several for each row."""

from typing import Literal, Unpack, overload

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss._functions.head import head_source
from jaxloss._functions.keywords import LinearScoreKeywords, LogProbsKeywords
from jaxloss._inputs.arguments import Arguments
from jaxloss._inputs.labels import add_excluded, add_one_or_several
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.scores import LogProbsCall
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.arithmetic.several_labels import SeveralLabels
from jaxloss_kernels.head import Strategy
from jaxloss_kernels.source import Logits


@overload
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[LogProbsKeywords],
) -> Array: ...
@overload
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LogProbsKeywords],
) -> tuple[Array, Array]: ...
@overload
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: bool,
    **options: Unpack[LogProbsKeywords],
) -> Array | tuple[Array, Array]: ...
def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: bool = False,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    ignore_index: ArrayLike | None = -100,
    num_classes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, Array]:
    """Each label's log-probability under its row's softmax, as a policy gradient needs it.

        log_p = log_softmax(logits)
        log_probs = log_p[labels]
        entropy = -sum(exp(log_p) * log_p)

    >>> legal = jnp.array([[True, True, False]])
    >>> jaxloss.log_probs(jnp.zeros((1, 3)), jnp.array([1]), where=legal, return_entropy=True)
    (Array([-0.6931472], dtype=float32), Array([0.6931472], dtype=float32))

    Args:
        logits: `[..., V]`. Every axis but `axis` indexes rows.
        labels: Integer class ids: `[...]`, or `[..., k]` for several in each row.
        return_entropy: Whether to return `(log_probs, entropy)`. Both are differentiable.
        axis, where, ignore_index, num_classes, softcap, temperature, layout, implementation: As in
            `cross_entropy`.

    Returns:
        Float32 of the labels' shape, with 0 for an ignored one. The entropy is `[...]`, and 0 in a
        row whose labels are all ignored. Float64 input gives float64.
    """
    given = Arguments.held("logits", logits, axis, where, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    add_one_or_several(given, labels, ignore_index)
    objective = scoring_objective(given, return_entropy)
    return LogProbsCall(given.axes, layout, implementation, objective, Logits(), "none").run(
        given.finished()
    )


@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[LinearScoreKeywords],
) -> Array: ...
@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LinearScoreKeywords],
) -> tuple[Array, Array]: ...
@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: bool,
    **options: Unpack[LinearScoreKeywords],
) -> Array | tuple[Array, Array]: ...
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: bool = False,
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    exclude: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    chunk_size: int | None = None,
    ignore_index: ArrayLike | None = -100,
    num_classes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, Array]:
    """`log_probs(hidden @ head + bias, labels)`, a tile of logits at a time, as for DPO.

        log_p = log_softmax(hidden @ head + bias)
        log_probs = log_p[labels]
        entropy = -sum(exp(log_p) * log_p)

    A loss that is a sum over rows takes a matmul less through `linear_row_loss`.

    >>> jaxloss.linear_log_probs(jnp.ones((2, 8)), jnp.zeros((8, 4)), jnp.array([3, -100]))
    Array([-1.3862944,  0.       ], dtype=float32)

    Args:
        hidden: `[..., H]`.
        head: `[H, V]`, or `[V, H]` with `transpose_head`.
        labels: Integer class ids: `[...]`, or `[..., k]` for several in each row.
        return_entropy: Whether to return `(log_probs, entropy)`. Both are differentiable.
        bias, exclude, dtype, precision, strategy, chunk_size, ignore_index, num_classes, softcap,
            temperature, layout, implementation: As in `linear_cross_entropy`.

    Returns:
        Float32 of the labels' shape, with 0 for an ignored one. The entropy is `[...]`, and 0 in a
        row whose labels are all ignored. Float64 input gives float64.
    """
    given = Arguments.projected(hidden, head, bias, transpose_head, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    add_one_or_several(given, labels, ignore_index)
    add_excluded(given, exclude)
    source = head_source(given, dtype, precision, strategy, chunk_size, head=transpose_head)
    objective = scoring_objective(given, return_entropy)
    return LogProbsCall((), layout, implementation, objective, source, "none").run(given.finished())


def scoring_objective(given: Arguments, entropy: bool, scores: bool = False) -> CrossEntropy:
    if "listed" in given.inputs:
        return SeveralLabels(entropy=bool(entropy))
    return CrossEntropy(entropy=bool(entropy), scores=scores)
