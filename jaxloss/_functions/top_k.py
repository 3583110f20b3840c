"""The likeliest classes under the head's softmax."""

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss._functions.head import head_source
from jaxloss._inputs import checks as check
from jaxloss._inputs.arguments import Arguments
from jaxloss._inputs.labels import add_excluded
from jaxloss._layout import MeshLayout
from jaxloss._run.backends import Implementation
from jaxloss._run.scores import TopKCall
from jaxloss_kernels.arithmetic.several_labels import Likeliest
from jaxloss_kernels.head import Strategy


def linear_top_k(
    hidden: ArrayLike,
    head: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    transpose_head: bool = False,
    exclude: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    strategy: Strategy = "auto",
    chunk_size: int | None = None,
    num_classes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    layout: MeshLayout | None = None,
    implementation: Implementation = "auto",
) -> tuple[Array, Array]:
    """`lax.top_k(log_softmax(hidden @ head + bias), k)`, in one matmul and a tile of logits.

    >>> log_probs, ids = jaxloss.linear_top_k(jnp.ones(1), jnp.array([[0.0, 2.0, 1.0, 2.0]]), 3)
    >>> print(ids, f"{log_probs[0]:.4f}")
    [1 3 2] -0.9176

    Args:
        hidden: `[..., H]`.
        head: `[H, V]`, or `[V, H]` with `transpose_head`.
        k: Static, from 1 to the number of classes.
        bias, exclude, dtype, precision, strategy, chunk_size, num_classes, softcap, temperature,
            layout, implementation: As in `linear_cross_entropy`.

    Returns:
        Differentiable float32 log-probabilities `[..., k]`, the largest first, and their int32
        class ids. Of equal logits the lower id comes first. A row with fewer than `k` present
        classes ends in absent ones, at `-inf`. Float64 input gives float64.
    """
    given = Arguments.projected(hidden, head, bias, transpose_head, layout)
    given.add(num_classes, softcap=softcap, temperature=temperature)
    add_excluded(given, exclude)
    if not 1 <= (k := check.integer("k", k)) <= given.known_classes:
        raise ValueError(f"k must be between 1 and the {given.known_classes} classes, got {k}")
    source = head_source(given, dtype, precision, strategy, chunk_size, head=transpose_head)
    return TopKCall((), layout, implementation, Likeliest(), source, "none", k).run(
        given.finished()
    )
