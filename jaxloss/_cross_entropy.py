"""Cross-entropy of logits that the caller holds."""

from typing import Any

from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxloss import _arguments as check
from jaxloss import _labels
from jaxloss._arguments import Checked, Inputs
from jaxloss._axes import class_width, row_shape
from jaxloss._backends import Implementation
from jaxloss._call import Call, run
from jaxloss._labels import Reduction
from jaxloss._layout import MeshLayout, total_classes
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.arithmetic.ranking import MOST_RANKED_CLASSES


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
) -> Any:
    """The cross-entropy `-sum(target * log_softmax(logits))` of each row, weighted and reduced.

    >>> logits = jnp.array([[1.0, 2.0, 3.0], [9.0, 9.0, 9.0]])
    >>> print(f"{jaxloss.cross_entropy(logits, jnp.array([2, -100])):.6f}")
    0.407606

    Args:
        logits: Scores of any rank. Every axis but `axis` indexes rows.
        labels: Integer class ids of the rows' shape, or floating or boolean targets of the logits'
            shape.
        axis: The class axis. Several are read as one, flattened in the order given.
        where: False for classes that are absent. Has the logits' rank; size-1 axes broadcast.
        weights: One per row, boolean or numeric. A row with weight 0 is dropped.
        class_weights: One per class. Multiplies a row's weight by that of its label.
        ignore_index: Rows with this integer label are dropped. `None` drops none.
        num_classes: Columns from this index on are padding.
        label_smoothing: With `e` here, the target becomes `(1 - e) * target + e / K` over the
            row's `K` present classes.
        z_loss: Adds this times `logsumexp(logits) ** 2` to each row's loss.
        softcap: With `c` here, logits become `c * tanh(logits / c)`.
        temperature: Divides the logits, after the cap.
        reduction: `"none"` for the weighted row losses, `"sum"`, or `"mean"`, which divides by the
            total weight of the rows that count.
        denominator: Replaces the mean's divisor. 0 gives a loss of 0.
        return_stats: Whether to return `(loss, RowStats)`.
        layout: The mesh axes that split rows and classes.
        implementation: `"auto"`, `"xla"`, `"pallas"`, `"gpu_interpret"` or `"tpu_interpret"`.

    Returns:
        The loss in float32, or in float64 for float64 input.

    Raises:
        TypeError, ValueError: For a wrong type or shape, or an invalid Python or NumPy value. An
            invalid value in a JAX array makes its row's loss and gradient NaN instead.
    """
    logits = check.floating("logits", logits)
    axes = check.class_axes(axis, "logits", logits.shape)
    rows, width = row_shape(logits.shape, axes), class_width(logits.shape, axes)
    classes = total_classes(width, layout)
    inputs = {
        "logits": logits,
        **check.class_mask(where, logits.shape),
        **check.class_limit(num_classes, classes),
        **check.options(
            label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, temperature=temperature
        ),
        **_labels.weighting(rows, width, weights, class_weights, reduction, denominator),
    }
    inputs |= either_labels(labels, "logits", logits, axes, classes, ignore_index, inputs)
    objective = objective_for(classes, return_stats, dense="targets" in inputs)
    return run(Call(objective, reduction, layout, implementation, axes=axes), inputs)


def either_labels(
    labels: Any,
    name: str,
    scores: Checked,
    axes: tuple[int, ...],
    classes: int,
    ignore_index: Any,
    inputs: Inputs,
) -> Inputs:
    """Class ids or dense targets, as their type says, for the `scores` called `name`."""
    if classes == 0:
        raise ValueError(f"{name} must have at least one class, got shape {scores.shape}")
    checked = check.array("labels", labels)
    if checked.dtype == bool and checked.shape == scores.shape:
        checked = checked.astype(scores.dtype)
    if check.is_floating(checked):
        return _labels.dense_targets(checked, scores.shape, axes, inputs)
    rows, mend = (
        row_shape(scores.shape, axes),
        _labels.mend_for_ids(checked.shape, scores.shape, axes),
    )
    return _labels.class_ids(checked, rows, classes, ignore_index, inputs, mend)


def objective_for(classes: int, return_stats: bool, dense: bool = False) -> CrossEntropy:
    if return_stats and not is_symbolic_dim(classes) and classes > MOST_RANKED_CLASSES:
        raise ValueError(f"return_stats takes at most {MOST_RANKED_CLASSES} classes, got {classes}")
    return CrossEntropy(dense=dense, statistics=bool(return_stats))
