"""Cross-entropy of logits that the caller holds."""

from typing import Literal, Unpack, overload

from jax import Array
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxloss._functions.keywords import CrossEntropyKeywords
from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._inputs.labels import add_labels
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.loss import LossCall
from jaxloss._stats import RowStats
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.arithmetic.ranking import MOST_RANKED_CLASSES
from jaxloss_kernels.source import Logits


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[CrossEntropyKeywords],
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_stats: Literal[True],
    **options: Unpack[CrossEntropyKeywords],
) -> tuple[Array, RowStats]: ...
@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_stats: bool,
    **options: Unpack[CrossEntropyKeywords],
) -> Array | tuple[Array, RowStats]: ...
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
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
    """The cross-entropy of each row's softmax with its label, weighted and reduced.

        z = softcap * tanh(logits / softcap) / temperature
        row loss = -sum(target * log_softmax(z)) + z_loss * logsumexp(z) ** 2

    >>> logits = jnp.array([[1.0, 2.0, 3.0], [9.0, 9.0, 9.0]])
    >>> print(f"{jaxloss.cross_entropy(logits, jnp.array([2, -100])):.6f}")
    0.407606

    Args:
        logits: `[..., V]`. Every axis but `axis` indexes rows.
        labels: Integer class ids `[...]`, or floating or boolean targets `[..., V]`.
        axis: The class axis. Several are read as one, flattened in the order given.
        where: False for classes that are absent. Has the logits' rank; size-1 axes broadcast.
        weights: `[...]`, boolean or numeric. A row with weight 0 is dropped.
        class_weights: `[V]`. Multiplies a row's weight by that of its label.
        ignore_index: Rows with this integer label are dropped. `None` drops none.
        num_classes: Columns from this index on are padding.
        label_smoothing: With `e` here, the target becomes `(1 - e) * target + e / K` over the
            row's `K` present classes.
        z_loss: Adds this times `logsumexp(logits) ** 2` to each row's loss.
        softcap: With `c` here, logits become `c * tanh(logits / c)`.
        temperature: Divides the logits, after the cap. Like `label_smoothing` and `z_loss`, it is
            one number or has the rows' shape.
        reduction: `"none"` for the weighted row losses, `"sum"`, or `"mean"`, which divides by the
            total weight of the rows that count.
        denominator: Replaces the mean's divisor. 0 gives a loss of 0.
        return_stats: Whether to return `(loss, RowStats)`.
        layout: The mesh axes that split rows and classes.
        implementation: `"auto"`, `"xla"`, `"pallas"`, `"gpu_interpret"` or `"tpu_interpret"`.

    Returns:
        A scalar, or `[...]` with `reduction="none"`. It is float32, or float64 for float64 input.

    Raises:
        TypeError, ValueError: For a wrong type or shape, or an invalid Python or NumPy value. An
            invalid value in a JAX array makes its row's loss and gradient NaN instead.
    """
    given = Arguments.held("logits", logits, axis, where, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    given.add(label_smoothing=label_smoothing, z_loss=z_loss)
    given.weigh(reduction, denominator, weights=weights, class_weights=class_weights)
    add_labels(given, "logits", labels, ignore_index)
    objective = objective_for(given, return_stats)
    return LossCall(given.axes, layout, implementation, objective, Logits(), reduction).run(
        given.finished()
    )


def objective_for(given: Arguments, return_stats: bool) -> CrossEntropy:
    classes = given.classes
    if return_stats and not is_symbolic_dim(classes) and classes > MOST_RANKED_CLASSES:
        raise ValueError(f"return_stats takes at most {MOST_RANKED_CLASSES} classes, got {classes}")
    return CrossEntropy(dense="targets" in given.inputs, statistics=bool(return_stats))
