"""Calls that other libraries get wrong, with their right values, and the routes that run them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from helpers import IGNORED, assert_close, check, value_and_gradients

import jaxloss

inf, nan = np.inf, np.nan


def head_giving(logits):
    """A head with exactly these `[rows, classes]` logits. Its gradient is that of the logits.

    A column of -inf goes into the bias, and a row with no finite value into the hidden states.
    """
    rows = len(logits)
    absent = (logits == -inf).any(0)
    spoiled = ~np.isfinite(logits).any(1, keepdims=True) & ~absent.all()
    arrays = {
        "hidden": np.where(spoiled, logits[:, :1], np.eye(rows, max(rows, 1))),
        "head": np.where(absent | spoiled, 0, logits) if rows else np.ones((1, absent.size)),
        "bias": np.where(absent, -inf, 0),
    }
    return {name: array.astype(logits.dtype) for name, array in arrays.items()}


class Route(NamedTuple):
    """One way to compute a cross-entropy: from logits, or by a strategy of the fused head."""

    implementation: str = "xla"
    strategy: str | None = None

    def __str__(self):
        return f"{self.implementation}-{self.strategy or 'logits'}"

    @property
    def name(self):
        return "linear_cross_entropy" if self.strategy else "cross_entropy"

    @property
    def inputs(self):
        return ("hidden", "head", "bias") if self.strategy else ("logits",)

    def arguments(self, logits, labels, **options):
        inputs = {"logits": logits}
        if self.strategy:
            inputs = head_giving(logits) | {"strategy": self.strategy}
        return (
            inputs | {"labels": np.asarray(labels), "implementation": self.implementation} | options
        )

    def check(self, logits, labels, also=(), **options):
        """Compares with the reference, the gradients of the options named in `also` included."""
        return check(self.name, [*self.inputs, *also], **self.arguments(logits, labels, **options))

    def run(self, logits, labels, **options):
        """The loss, and the gradients of its sum by name."""
        cotangent = np.ones(np.shape(logits)[:1] if options.get("reduction") == "none" else (), "f")
        arguments = self.arguments(logits, labels, **options)
        function = getattr(jaxloss, self.name)
        return value_and_gradients(function, self.inputs, arguments, cotangent)[:2]


@dataclass(frozen=True)
class Case:
    """The mean `loss` of `[rows, classes]` logits, and its `gradient` with respect to them."""

    name: str
    values: list
    labels: list
    loss: float
    gradient: list
    options: dict = field(default_factory=dict)
    dtype: type = np.float32

    def __str__(self):
        return self.name

    @property
    def logits(self):
        return np.asarray(self.values, self.dtype)

    @property
    def is_dense(self):
        return np.ndim(self.labels) == 2

    def assert_right(self, loss, gradients):
        """`gradients` holds that of "logits", or those of the arrays from `head_giving`."""
        chex.assert_type(loss, np.float32)
        chex.assert_type(list(gradients.values()), self.dtype)
        assert_close(loss, self.loss, scale=0)
        expected = np.asarray(self.gradient, np.float64)
        if "logits" in gradients:
            assert_close(gradients["logits"], expected, scale=0)
            return
        head = head_giving(self.logits)["head"].astype(np.float64)
        terms = np.nan_to_num(np.abs(expected) @ np.abs(head.T)).max(initial=0)
        assert_close(gradients["hidden"], expected @ head.T, working=self.dtype, scale=terms)
        assert_close(gradients["bias"], expected.sum(0), working=self.dtype)
        by_head = expected if len(expected) else np.zeros_like(head)
        assert_close(gradients["head"], by_head, working=self.dtype, scale=0)


def _confident(name, values, dtype):
    """A row whose label, class 0, leads two equal classes."""
    odds = np.exp(values[1] - values[0])
    gradient = np.array([[-2, 1, 1]]) * odds / (1 + 2 * odds)
    return Case(name, [values], [0], np.log1p(2 * odds), gradient, dtype=dtype)


def _uniform(name, classes, label, dtype):
    gradient = 1 / classes - (np.arange(classes) == label)
    return Case(name, np.zeros((1, classes)), [label], np.log(classes), [gradient], dtype=dtype)


_RAMP, _RAMP_LOSS, _LOG_2 = [1, 2, 3], 0.40760596, np.log(2)
_P = np.array([0.09003057, 0.24472847, 0.66524096])
_LAST = _P - [0, 0, 1]

# Arrays are to be traced: from the host, the invalid labels raise instead.
CASES = [
    _confident("tiny loss", [20, 0, 0], np.float32),
    Case("huge equal logits", [[1e8] * 3], [0], np.log(3), [[-2 / 3, 1 / 3, 1 / 3]]),
    _confident("small loss in bfloat16", [16, 10, 10], jnp.bfloat16),
    _uniform("more classes than float16 counts", 70_000, 0, np.float16),
    Case("large loss", [[0, 200]], [0], 200, [[-1, 1]]),
    Case("absent class", [[-inf, 0, 0]], [1], _LOG_2, [[0, -0.5, 0.5]]),
    Case("absent class, dense", [[-inf, 0, 0]], [[0.0, 1.0, 0.0]], _LOG_2, [[0, -0.5, 0.5]]),
    Case(
        "absent class, smoothed",
        [[-inf, 0, 0]],
        [1],
        _LOG_2,
        [[0, -0.45, 0.45]],
        {"label_smoothing": 0.1},
    ),
    Case(
        "padding under a cap",
        [[0, 0, 9]],
        [0],
        _LOG_2,
        [[-0.5, 0.5, 0]],
        {"num_classes": 2, "softcap": 30},
    ),
    Case("target of mass 2", [_RAMP], [[0.0, 0.0, 2.0]], 2 * _RAMP_LOSS, [2 * _LAST]),
    Case("label below the range", [_RAMP], [-1], nan, [[nan] * 3]),
    Case("label above the range", [_RAMP], [3], nan, [[nan] * 3]),
    Case("NaN in an ignored row", [[nan] * 3, _RAMP], [IGNORED, 2], _RAMP_LOSS, [[0] * 3, _LAST]),
    Case("all rows ignored", [_RAMP, _RAMP], [IGNORED, IGNORED], 0, np.zeros((2, 3))),
    Case("no rows", np.zeros((0, 3)), np.zeros(0, np.int32), 0, np.zeros((0, 3))),
    _uniform("uint8 label that wraps to -100", 200, np.uint8(156), np.float32),
    Case(
        "weights that sum to less than 1",
        [_RAMP, _RAMP],
        [2, 1],
        _RAMP_LOSS + 0.5,
        [_LAST / 2, (_P - [0, 1, 0]) / 2],
        {"weights": np.float32([0.25, 0.25])},
    ),
    Case(
        "first half of the rows padding",
        [_RAMP] * 4,
        [IGNORED, IGNORED, 2, 2],
        _RAMP_LOSS,
        [[0] * 3, [0] * 3, _LAST / 2, _LAST / 2],
    ),
]
INTEGER_CASES = [case for case in CASES if not case.is_dense]
