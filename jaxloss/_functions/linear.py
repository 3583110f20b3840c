"""Losses fused with the output projection, so that the logits never exist whole."""

from typing import Any, Literal, Unpack, get_args, overload

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxloss._functions.cross_entropy import objective_for
from jaxloss._functions.keywords import LinearKeywords, LogProbsKeywords
from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._inputs.checks import choice
from jaxloss._inputs.labels import add_class_ids
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.loss import LossCall
from jaxloss._stats import RowStats
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.head import Head, Strategy


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[LinearKeywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_stats: Literal[True],
    **options: Unpack[LinearKeywords],
) -> tuple[Array, RowStats]: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_stats: bool,
    **options: Unpack[LinearKeywords],
) -> Array | tuple[Array, RowStats]: ...
def linear_cross_entropy(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: ArrayLike | None = -100,
    num_classes: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, RowStats]:
    """`cross_entropy(hidden @ head + bias, labels)`, a tile of logits at a time.

        row loss = -log_softmax(hidden @ head + bias)[label]

    The logits stay in float32. Rows that are ignored or have weight 0 cost no matmul work.

    >>> hidden, head = jnp.ones((2, 5, 8)), jnp.zeros((8, 100))
    >>> print(f"{jaxloss.linear_cross_entropy(hidden, head, jnp.zeros((2, 5), int)):.4f}")
    4.6052

    Args:
        hidden: `[..., H]`.
        head: `[H, V]`, or `[V, H]` with `transpose_head`, as a tied embedding is.
        labels: Integer class ids, `[...]`.
        bias: `[V]`. A class with a bias of `-inf` is absent.
        transpose_head: Whether `head` is `[V, H]`.
        precision: Of the matmuls, as in `jax.lax.dot_general`.
        strategy: `"speed"` makes the gradients in the forward pass: three matmuls, and at most the
            float32 gradients held until the backward pass. `"memory"` makes the logits again there:
            four matmuls, and only row statistics held. `"auto"` is mostly `"speed"`.
        weights: `[...]`, boolean or numeric.
        class_weights: `[V]`.
        reduction: `"mean"` over the counted rows' weight, `"sum"` or `"none"`.
        return_stats: Whether to return `(loss, RowStats)`.
        ignore_index, num_classes, label_smoothing, z_loss, softcap, temperature, denominator,
            layout, implementation: As in `cross_entropy`.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`. Float64 input gives float64.
    """
    given = Arguments.projected(hidden, head, bias, transpose_head, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    given.add(label_smoothing=label_smoothing, z_loss=z_loss)
    given.weigh(reduction, denominator, weights=weights, class_weights=class_weights)
    add_class_ids(given, labels, ignore_index)
    source = head_source(precision, strategy, head=transpose_head)
    objective = objective_for(given, return_stats)
    return LossCall((), layout, implementation, objective, source, reduction).run(given.inputs)


@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[LogProbsKeywords],
) -> Array: ...
@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: Literal[True],
    **options: Unpack[LogProbsKeywords],
) -> tuple[Array, Array]: ...
@overload
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: bool,
    **options: Unpack[LogProbsKeywords],
) -> Array | tuple[Array, Array]: ...
def linear_log_probs(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    return_entropy: bool = False,
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    precision: lax.PrecisionLike = None,
    ignore_index: ArrayLike | None = -100,
    num_classes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> Array | tuple[Array, Array]:
    """Each label's log-probability under the head's softmax, for DPO, PPO and GRPO.

        log_p = log_softmax(hidden @ head + bias)
        log_probs = log_p[label]
        entropy = -sum(exp(log_p) * log_p)

    >>> jaxloss.linear_log_probs(jnp.ones((2, 8)), jnp.zeros((8, 4)), jnp.array([3, -100]))
    Array([-1.3862944,  0.       ], dtype=float32)

    Args:
        hidden: `[..., H]`.
        head: `[H, V]`, or `[V, H]` with `transpose_head`.
        labels: Integer class ids, `[...]`.
        return_entropy: Whether to return `(log_probs, entropy)`. Both are differentiable.
        bias: `[V]`.
        precision, ignore_index, num_classes, softcap, temperature, layout, implementation: As in
            `linear_cross_entropy`.

    Returns:
        Float32 `[...]`, with 0 in ignored rows. Float64 input gives float64.
    """
    given = Arguments.projected(hidden, head, bias, transpose_head, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    add_class_ids(given, labels, ignore_index)
    source = head_source(precision, "auto", head=transpose_head)
    objective = CrossEntropy(entropy=bool(return_entropy))
    result = LossCall((), layout, implementation, objective, source, "none").run(given.inputs)
    # Subtracting from 0 gives ignored rows 0 where negation would give them -0.
    return (0 - result[0], result[1]) if return_entropy else 0 - result


def head_source(precision: lax.PrecisionLike, strategy: Any, **transposed: bool) -> Head:
    choice("strategy", strategy, get_args(Strategy))
    # Derivative rules are traced later, outside any `jax.default_matmul_precision` around the call.
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    return Head(frozenset(name for name, flag in transposed.items() if flag), precision, strategy)
