"""Each way of differentiating a call, compared with the reference."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from helpers import IGNORED, expect, split_arrays, without

import jaxloss
from jaxloss.selfcheck.tolerances import tolerance

# Past this, a float32 sum of such terms may overflow although its true value does not.
HUGE = 1e30
STEP = 1e-4
_OF_THE_LOSS_ONLY = [
    "weights",
    "class_weights",
    "label_smoothing",
    "z_loss",
    "reduction",
    "denominator",
]
_OF_THE_DIVERGENCE_ONLY = ["beta", "label_weight", "temperature"]
PER_LOGIT = {"x", "logits", "log_probs", "hidden", "head", "bias"}


def _reverse(function, point, direction, cotangent):
    return jax.vjp(function, point)[1](cotangent)[0]


def _forward(function, point, direction, cotangent):
    return jax.jvp(function, (point,), (direction,))[1]


def _nested(outer, inner):
    def twice(function, point, direction, cotangent):
        def once(point):
            return inner(function, point, direction, cotangent)

        return outer(once, point, direction, direction if inner is _reverse else cotangent)

    return twice


MODES = {
    "reverse": _reverse,
    "forward": _forward,
    "forward over reverse": _nested(_forward, _reverse),
    "reverse over reverse": _nested(_reverse, _reverse),
    "reverse over forward": _nested(_reverse, _forward),
}


def drawn_mode(seed):
    """Their number and that of the functions have no common factor, so every pair comes up."""
    return list(MODES)[seed % len(MODES)]


def differentiator(name, mode, static, place=None):
    """A function of the trained arrays, the other arrays, a direction and a cotangent."""

    def function(statistics=None, **arguments):
        if name == "linear_top_k":
            return jaxloss.linear_top_k(**arguments)[0]
        if statistics is None:
            return getattr(jaxloss, name)(**arguments)
        loss, stats = getattr(jaxloss, name)(**arguments, return_stats=True)
        return loss, {field: getattr(stats, field) for field in statistics}

    def call(arrays):
        return function(**arrays, **static)

    if place is not None:
        call = place.global_function(function, static)
    return lambda point, rest, *vectors: MODES[mode](lambda x: call(rest | x), point, *vectors)


@cache
def _compiled(name, mode, static, place):
    return jax.jit(differentiator(name, mode, dict(static), place))


def _gradients(name, arguments, cotangent):
    if "statistics" not in arguments:
        return expect(name, **arguments)[1](cotangent)
    of_loss = expect(name, **without(arguments, "statistics"))[1](cotangent[0])
    read = without(arguments, *_OF_THE_LOSS_ONLY, "statistics")
    unread = []
    if "distillation" in name:
        unread = _OF_THE_DIVERGENCE_ONLY + [key for key in read if key.startswith("teacher")]
    _, pull = expect(
        "linear_statistics" if "head" in read else "statistics", **without(read, *unread)
    )
    of_stats = without(pull(cotangent[1]), *unread)
    return {key: gradient + of_stats.get(key, 0) for key, gradient in of_loss.items()}


def _expected(name, mode, arguments, direction, cotangent):
    """The gradient, or for second order its slope along `direction` by central differences."""
    # The operands are exact in any `dtype`, which would round a step away.
    arguments = without(arguments, "dtype")
    if name == "linear_top_k":  # a step must not break ties
        (log_probs, ids), _ = expect(name, **arguments)
        labels = np.where(log_probs > -np.inf, ids, IGNORED)
        name, arguments = "linear_log_probs", without(arguments, "k") | {"labels": labels}

    def gradient(distance):
        moved = {
            k: np.float64(arguments[k]) + distance * np.float64(d) for k, d in direction.items()
        }
        gradients = _gradients(name, arguments | moved, jax.tree.map(np.float64, cotangent))
        return {key: gradients[key] for key in direction}

    first = gradient(0)
    if "over" not in mode:
        return first, first
    with np.errstate(invalid="ignore"):
        return first, jax.tree.map(
            lambda a, b: (a - b) / (2 * STEP), gradient(STEP), gradient(-STEP)
        )


def _largest(tree):
    return max(np.abs(np.float64(leaf)).max(initial=0) for leaf in jax.tree.leaves(tree))


def check_derivative(name, mode, arguments, direction, cotangent, place=None):
    """Differentiates in the arguments that `direction` names. Returns how many were compared."""
    arrays, static = split_arrays(arguments)
    point = {key: arrays.pop(key) for key in direction}
    actual = _compiled(name, mode, tuple(static.items()), place)(
        point, arrays, direction, cotangent
    )
    first, expected = _expected(name, mode, arguments, direction, cotangent)
    assert not np.isnan(_largest(first)), "the reference has no answer"
    dtype = next(x.dtype for key, x in arguments.items() if key in PER_LOGIT)
    error = max(tolerance(dtype), tolerance(arguments.get("dtype", dtype))) * (
        4 if mode == "reverse" else 16
    )
    limit = min(HUGE, float(jnp.finfo(dtype).max) / 16)

    if mode == "forward":
        terms = jax.tree.map(lambda g, d: g * np.float64(d), expected, direction)
        pairs = zip(*map(jax.tree.leaves, (actual, cotangent)), strict=True)
        if (scale := _largest((expected, cotangent))) > HUGE:
            return 0
        paired = [
            np.float64(x)[weight != 0] * np.float64(weight)[weight != 0] for x, weight in pairs
        ]
        total = sum(map(np.sum, jax.tree.leaves(terms)))
        scale = max(scale, sum(np.linalg.norm(leaf.ravel()) for leaf in paired))
        np.testing.assert_allclose(sum(map(np.sum, paired)), total, error, error * scale)
        return 1

    compared = 0
    for key, derivative in actual.items():
        # The derivatives in the other inputs are differences of losses, which may be large.
        beside = (expected[key], first[key]) if key in PER_LOGIT else (expected, first)
        if (scale := _largest((beside, cotangent))) < (limit if key in PER_LOGIT else HUGE):
            np.testing.assert_allclose(
                np.float64(derivative), expected[key], error, error * scale, err_msg=key
            )
            compared += 1
    return compared
