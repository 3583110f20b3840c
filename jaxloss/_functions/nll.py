"""The negative log-likelihood of log-probabilities that the caller has already made."""

from jax import Array
from jax.typing import ArrayLike

from jaxloss._inputs.arguments import Arguments, Reduction
from jaxloss._inputs.labels import add_labels
from jaxloss._layout import MeshLayout
from jaxloss._run.nll import NllCall


def nll_loss(
    log_probs: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: ArrayLike | None = -100,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    layout: MeshLayout | None = None,
) -> Array:
    """`-sum(target * log_probs)` of each row, weighted and reduced. Nothing is normalised.

    >>> print(jaxloss.nll_loss(jnp.array([[-0.5, -1.0], [-2.0, -0.25]]), jnp.array([0, 1])))
    0.375

    Args:
        log_probs: `[..., V]`.
        labels: Integer class ids `[...]`, or floating or boolean targets `[..., V]`.
        axis, weights, class_weights, ignore_index, reduction, denominator, layout: As in
            `cross_entropy`.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`. Float64 input gives float64.
    """
    given = Arguments.held("log_probs", log_probs, axis, None, layout)
    given.weigh(reduction, denominator, weights=weights, class_weights=class_weights)
    add_labels(given, "log_probs", labels, ignore_index)
    return NllCall(given.axes, layout, "xla", reduction).run(given.inputs)
