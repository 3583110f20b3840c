"""Losses fused with the output projection, so that the logits never exist whole."""

from typing import Any, Literal, get_args

from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from jaxloss import _arguments as check
from jaxloss import _labels
from jaxloss._arguments import Inputs
from jaxloss._backends import Implementation
from jaxloss._call import Call, run
from jaxloss._cross_entropy import objective_for
from jaxloss._labels import Reduction
from jaxloss._layout import MeshLayout, total_classes
from jaxloss_kernels.arithmetic.cross_entropy import CrossEntropy
from jaxloss_kernels.head import Head

Strategy = Literal["auto", "speed", "memory"]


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
) -> Any:
    """`cross_entropy(hidden @ head + bias, labels)`, a tile of logits at a time.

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
        strategy: `"speed"` makes the gradients in the forward pass: three matmuls, and one float32
            head gradient held until the backward pass. `"memory"` makes the logits again in the
            backward pass: four matmuls, and only row statistics held. `"auto"` is mostly `"speed"`.

    The other arguments, the result and the errors are those of `cross_entropy`.
    """
    inputs, rows, width = projection(hidden, head, bias, transpose_head)
    classes = total_classes(width, layout)
    inputs |= {
        **check.class_limit(num_classes, classes),
        **check.options(
            label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, temperature=temperature
        ),
        **_labels.weighting(rows, width, weights, class_weights, reduction, denominator),
    }
    inputs |= _labels.class_ids(check.array("labels", labels), rows, classes, ignore_index, inputs)
    source = head_source(precision, strategy, head=transpose_head)
    objective = objective_for(classes, return_stats)
    return run(Call(objective, reduction, layout, implementation, source), inputs)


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
) -> Any:
    """Each label's log-probability under `softmax(hidden @ head + bias)`, for DPO, PPO and GRPO.

    >>> jaxloss.linear_log_probs(jnp.ones((2, 8)), jnp.zeros((8, 4)), jnp.array([3, -100]))
    Array([-1.3862944,  0.       ], dtype=float32)

    Returns:
        An array of the labels' shape, with 0 in ignored rows. With `return_entropy`, a pair of it
        and each row's entropy. Both are differentiable.

    The other arguments are those of `linear_cross_entropy`.
    """
    inputs, rows, width = projection(hidden, head, bias, transpose_head)
    classes = total_classes(width, layout)
    inputs |= check.class_limit(num_classes, classes)
    inputs |= check.options(softcap=softcap, temperature=temperature)
    inputs |= _labels.class_ids(check.array("labels", labels), rows, classes, ignore_index, inputs)
    source = head_source(precision, "auto", head=transpose_head)
    objective = CrossEntropy(entropy=bool(return_entropy))
    result = run(Call(objective, "none", layout, implementation, source), inputs)
    # Subtracting from 0 gives ignored rows 0 where negation would give them -0.
    return (0 - result[0], result[1]) if return_entropy else 0 - result


def projection(
    hidden: Any, head: Any, bias: Any, transposed: bool, prefix: str = ""
) -> tuple[Inputs, tuple[int, ...], int]:
    """The checked arrays, the rows' shape and the head's width."""
    names = [prefix + name for name in ("hidden", "head", "bias", "transpose_head")]
    hidden, head = check.floating(names[0], hidden), check.floating(names[1], head)
    if hidden.ndim == 0:
        raise ValueError(f"{names[0]} must have shape [..., H], got a scalar")
    size = hidden.shape[-1]
    if head.ndim != 2 or head.shape[1 if transposed else 0] != size:
        raise ValueError(
            f"{names[1]} must have shape [{size}, V], or [V, {size}] with {names[3]}=True, to fit "
            f"{names[0]} of shape {hidden.shape}; got {head.shape} with {names[3]}={transposed}"
        )
    width = head.shape[0 if transposed else 1]
    if width == 0:
        raise ValueError(f"{names[1]} must have at least one class, got shape {head.shape}")
    if any(map(is_symbolic_dim, head.shape)):
        raise ValueError(
            f"{names[1]} must have a fixed shape, from which its tiles are planned, got "
            f"{head.shape}; export with symbolic rows only, or call the loss on `hidden @ head`"
        )
    inputs = {names[0]: hidden, names[1]: head}
    if bias is not None:
        checked = check.floating(names[2], bias)
        inputs[names[2]] = check.shaped(names[2], checked, (width,), "one per class")
    return inputs, hidden.shape[:-1], width


def head_source(precision: lax.PrecisionLike, strategy: Any, **transposed: bool) -> Head:
    check.choice("strategy", strategy, get_args(Strategy))
    precision = tuple(precision) if isinstance(precision, list) else precision
    return Head(frozenset(name for name, flag in transposed.items() if flag), precision, strategy)
