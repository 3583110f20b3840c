"""What each input of a call is. Checks, layouts and derivative rules all read it here."""

from collections.abc import Callable
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

Inputs = dict[str, Any]
"""A call's arrays, by their names in the table. What was not given is left out."""

IGNORED, INVALID = -1, -2
"""The negative values of a label."""


class Per(Enum):
    """The axes of an input or a result."""

    CALL = "one number"
    ROW = "one per row"  # and maybe further axes, which are never split
    SHARED = "of any shape, and never split"
    CLASS = "one per class"
    LOGIT = "one per logit"
    STATE = "one per row and feature"
    HEAD = "one per feature and class"


class Range(NamedTuple):
    holds: Callable[[Any], Any]
    words: str


Reader = Literal["source", "arithmetic", "weighing", "function", "metrics"]


class Input(NamedTuple):
    per: Per
    reader: Reader  # a source makes the logits from it; the arithmetic finds it in its `row`
    argument: str = ""  # its public name, if that is another
    default: float | None = None  # at which it is left out
    valid: Range | None = None  # raises on the host, and gives NaN rows in a JAX array
    gradient: Literal["rule", "jax", "none"] = "jax"  # "rule" is hand-written
    fill: float = 0  # where a layout pads it
    fill_needs: str = ""  # the input without which padded rows or classes would count
    scores: bool = False  # whether every class shard must have its own
    own_width: bool = False  # whether it may be padded to another number of classes than the call
    or_one: bool = False  # whether one number may stand for all rows
    barrier: bool = False  # whether a CPU must store it, so that all passes read the same bits


_POSITIVE = Range(lambda x: (x > 0) & (x < np.inf), "positive and finite")
_SHARE = Range(lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
_FINITE = Range(lambda x: abs(x) < np.inf, "finite")
_OPTION = Input(Per.ROW, "arithmetic", or_one=True)
_LOGITS = Input(Per.LOGIT, "source", gradient="rule", fill=-np.inf, scores=True, barrier=True)

TABLE = {
    "logits": _LOGITS,
    "log_probs": _LOGITS._replace(barrier=False),
    "teacher": _LOGITS._replace(argument="teacher_logits", gradient="none", fill_needs="weights"),
    "targets": Input(Per.LOGIT, "source", "labels"),
    "where": Input(Per.LOGIT, "source"),
    "hidden": Input(Per.STATE, "source", gradient="rule"),
    "head": Input(Per.HEAD, "source", gradient="rule", fill_needs="num_classes", scores=True),
    "bias": Input(Per.CLASS, "source", gradient="rule"),
    "teacher_hidden": Input(Per.STATE, "source", gradient="none", fill_needs="weights"),
    "teacher_head": Input(Per.HEAD, "source", gradient="none", scores=True, own_width=True),
    "teacher_bias": Input(Per.CLASS, "source", gradient="none", own_width=True),
    "label": Input(Per.ROW, "arithmetic", "labels", fill=IGNORED, fill_needs="num_classes"),
    "listed": Input(Per.ROW, "arithmetic", "labels", fill=IGNORED, fill_needs="num_classes"),
    "exclude": Input(Per.ROW, "arithmetic", fill=-1, fill_needs="num_classes"),
    "num_classes": Input(Per.CALL, "arithmetic", fill_needs="num_classes"),
    "label_smoothing": _OPTION._replace(default=0, valid=_SHARE),
    "z_loss": _OPTION._replace(default=0, valid=_FINITE),
    "label_weight": _OPTION._replace(default=1, valid=_FINITE),
    "softcap": Input(Per.CALL, "arithmetic", valid=_POSITIVE, gradient="rule"),
    "teacher_softcap": Input(Per.CALL, "arithmetic", valid=_POSITIVE, gradient="none"),
    "temperature": _OPTION._replace(default=1, valid=_POSITIVE, gradient="rule", fill=1),
    "weights": Input(Per.ROW, "weighing"),
    "class_weights": Input(Per.CLASS, "weighing"),
    "denominator": Input(Per.CALL, "weighing", valid=Range(lambda x: x == x, "a number")),
    "data": Input(Per.ROW, "function"),
    "closure": Input(Per.SHARED, "function", "a value that the function closes over"),
    **dict.fromkeys(("loss", "log_prob", "rank", "valid", "groups"), Input(Per.ROW, "metrics")),
}


def kind_of(name: str) -> str:
    """The leaves of a pytree share an entry, and are called `data/0`, `data/1` and so on."""
    return name.partition("/")[0]


def described(name: str) -> Input:
    if (kind := kind_of(name)) not in TABLE:
        raise KeyError(f"{name!r} is not in the table of inputs, {__name__}.TABLE")
    return TABLE[kind]


def read_by(reader: Reader, inputs: Inputs) -> Inputs:
    return {name: x for name, x in inputs.items() if described(name).reader == reader}


def is_parameter(name: str) -> bool:
    """Whether it has classes but no rows."""
    return described(name).per in (Per.HEAD, Per.CLASS)


def is_shared(name: str) -> bool:
    """Whether every row reads all of it."""
    return described(name).per is Per.SHARED


def public_name(name: str) -> str:
    return described(name).argument or kind_of(name)
