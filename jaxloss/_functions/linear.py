"""The cross-entropy fused with the output projection."""

from typing import Literal, Unpack, overload

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss._functions.cross_entropy import objective_for
from jaxloss._functions.head import head_source
from jaxloss._functions.keywords import LinearKeywords
from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._inputs.labels import add_class_ids, add_excluded
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.loss import LossCall
from jaxloss._stats import RowStats
from jaxloss_kernels.head import Strategy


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
    exclude: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    chunk_size: int | None = None,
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

    The logits stay in float32. Chunks of rows that are ignored or have weight 0 are skipped.

    >>> hidden, head = jnp.ones((2, 5, 8)), jnp.zeros((8, 100))
    >>> print(f"{jaxloss.linear_cross_entropy(hidden, head, jnp.zeros((2, 5), int)):.4f}")
    4.6052

    Args:
        hidden: `[..., H]`.
        head: `[H, V]`, or `[V, H]` with `transpose_head`, as a tied embedding is.
        labels: Integer class ids, `[...]`.
        bias: `[V]`. A class with a bias of `-inf` is absent.
        transpose_head: Whether `head` is `[V, H]`.
        exclude: `[..., m]` class ids that are absent in that row. A negative entry is none.
        dtype: Of the matmuls' operands, by default their promoted type. Gradients keep their
            input's type, and are not rounded to this one.
        precision: Of the matmuls, as in `jax.lax.dot_general`.
        strategy: `"speed"` makes the gradients in the forward pass: three matmuls, and at most the
            float32 gradients held until the backward pass. `"memory"` makes the logits again there:
            four matmuls, and only row statistics held. `"auto"` is mostly `"speed"`.
        chunk_size: The most rows whose logits exist at once on a device.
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
    add_excluded(given, exclude)
    source = head_source(given, dtype, precision, strategy, chunk_size, head=transpose_head)
    objective = objective_for(given, return_stats)
    return LossCall((), layout, implementation, objective, source, reduction).run(given.finished())
