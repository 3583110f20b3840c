"""The contract between row arithmetic and the back ends that run it.

Arithmetic is elementwise and knows nothing of tile sizes. A back end fetches tiles, reduces them
over the classes and stores them, and knows nothing of losses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxloss_kernels import elementary

Row = dict[str, Array]
"""What is known of each row, by name. An entry is a scalar or has the rows' shape.

Some have an axis more, for several columns of the row. No back end sees those.
"""

Sums = dict[str, Array]


def _indicator(condition: Array, like: Array) -> Array:
    return jnp.where(condition, jnp.ones((), like.dtype), jnp.zeros((), like.dtype))


def _finite(x: Array) -> Array:
    return jnp.maximum(x, jnp.finfo(x.dtype).min)


def _map_finite(function: Callable[[Array], Array], x: Array) -> Array:
    absent = x == -jnp.inf
    return jnp.where(absent, x, function(jnp.where(absent, 0.0, x)))


def _product(weight: Array, value: Array) -> Array:
    return weight * jnp.where((weight == 0) & (value == -jnp.inf), 0.0, value)


class Math(NamedTuple):
    """The functions that a back end may lack, or have a quicker or a differentiable form of."""

    exp: Callable[[Array], Array] = jnp.exp
    tanh: Callable[[Array], Array] = jnp.tanh
    log1p: Callable[[Array], Array] = elementary.log1p
    stop_gradient: Callable[[Array], Array] = lax.stop_gradient
    # A number that is combined with a whole tile in a fold.
    constant: Callable[[Any], Any] = lambda value: value
    # Comparisons as 1.0 or 0.0. The two sides are never both infinite.
    greater: Callable[[Any, Any], Array] = lambda a, b: _indicator(a > b, a - b)
    at_least: Callable[[Any, Any], Array] = lambda a, b: _indicator(a >= b, a - b)
    # Finite values, with 0 in the label's column.
    off_label: Callable[["Tile", Array], Array] = lambda tile, x: jnp.where(tile.is_label, 0.0, x)
    # Values in the rows whose flag is not 0, and 0 in the others.
    flagged: Callable[["Tile", Array, Array], Array] = lambda _, flag, x: jnp.where(flag != 0, x, 0)
    # Exponentials times a mask of the maxima, where they are 1. Only a derivative needs them.
    at_peak: Callable[[Array, Array], Array] = lambda exponential, mask: mask
    # Raises -inf to the lowest finite number.
    finite: Callable[[Array], Array] = _finite
    # A finite number with the same exponential.
    exponent: Callable[[Array], Array] = _finite
    # `function(x)`, except that -inf stays -inf.
    map_finite: Callable[[Callable[[Array], Array], Array], Array] = _map_finite
    # A product of which one factor may be so large that a derivative overflows.
    times: Callable[[Array, Array], Array] = jnp.multiply
    # A weight times a value that is at most 0, with 0 * -inf = 0.
    product: Callable[[Array, Array], Array] = _product


class Operands(NamedTuple):
    """What a pass reads. `wide["logits"]` is always there and has the full shape."""

    wide: dict[str, Array]  # [*rows, classes]; a boolean mask may have size-1 axes
    row: Row  # float32 or int32 (float64 on XLA)
    label: Array | None = None  # int32 [*rows]: one marked column, or out of range for none


class Tile(NamedTuple):
    """A piece of the operands, with everything broadcastable to the piece's shape."""

    wide: dict[str, Array]  # in their stored types
    row: Row
    column: Array  # int32 index along the class axis
    is_label: Array | bool
    math: Math


class Summary(NamedTuple):
    """The mergeable statistics of some of a row's classes."""

    shift: Array | None
    sums: Sums


class Shortcut(NamedTuple):
    """A cheaper way to a fold's summary, with no peak, which a back end may try first."""

    terms: Callable[[Tile, Any], Sums]
    holds: Callable[[Summary, Row], Array]  # for each row, whether the result can stand
    shift: str | None = None  # the term of `at_label` that stands in for the peak
    # The write that follows, with no select. It can stand in rows whose first value is finite.
    values: Callable[[Tile, Sums], Array] | None = None


class Fold(NamedTuple):
    """A reduction over the classes: the maximum of `peak`, then the sums of `terms` given it.

    `rescale(summary, shift, row, math)` restates sums for a shift no lower than their own. It is
    None where the terms do not depend on the shift. A shift over no class is `lowest(dtype)`.
    `at_label` gives terms that are nonzero in the label's column alone. They are picked, not
    reduced. `at_listed` gives the same for each of the columns `row["listed"]`, on a last axis.
    `chained(tile, shift, total)` gives a whole row's sums from reductions that each feed the
    next, which a back end may prefer.
    """

    name: str  # in profiles; folds with different terms have different names
    terms: Callable[[Tile, Any], Sums]
    peak: Callable[[Tile], Array] | None = None
    rescale: Callable[[Summary, Array, Row, Math], Sums] | None = None
    at_label: Callable[[Tile], Sums] | None = None
    shortcut: Shortcut | None = None
    chained: Callable[[Tile, Any, Callable[[Array], Array]], Sums] | None = None
    at_listed: Callable[[Tile], Sums] | None = None


class Write(NamedTuple):
    """An elementwise result of the logits' shape, rounded to `dtype` when it is stored."""

    values: Callable[[Tile], Array]
    dtype: DTypeLike
    replaces: str | None = None  # a wide operand whose buffer the result may take over
    # `values` straight from the fold's summary, with no select and no arithmetic on each row.
    from_summary: Callable[[Tile, Summary], Array] | None = None
    of_loss: bool = False  # whether it is a loss's gradient


Prepare = Callable[[Summary, Row, Math], Row]
"""Turns a whole row's summary into the `Tile.row` of the write that follows."""


class Backend(Protocol):
    """The three passes from which every function is built, and a look at the label's column."""

    @property
    def on_cpu(self) -> bool:
        """Whether it runs on a CPU."""

    @property
    def one_pass(self) -> bool:
        """Whether reading a row once for its value and its gradient pays."""

    def fuses(self, write: Write, logits: Array) -> bool:
        """Whether the compiler makes one pass of a fold and this write, if it has one result."""

    def pick(self, fold: Fold, operands: Operands) -> Sums:
        """Evaluate `fold.at_label`, giving 0 where the label lies in another piece."""

    def fold(self, fold: Fold, operands: Operands) -> Summary:
        """Reduce each row."""

    def write(self, write: Write, operands: Operands) -> Array:
        """Map each element."""

    def fold_and_write(
        self, fold: Fold, prepare: Prepare, write: Write, operands: Operands
    ) -> tuple[Summary, Array]:
        """Reduce each row and then map it, reading it once where it can be held."""


def lowest(dtype: DTypeLike) -> float:
    """The identity of a maximum."""
    return -jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min


def accumulator_type(*dtypes: DTypeLike) -> DTypeLike:
    """The type in which statistics of such inputs are kept."""
    return jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32


def restate(fold: Fold, summary: Summary, shift: Array | None, row: Row, math: Math) -> Sums:
    """The sums of `summary` as they would be had they been taken with `shift`."""
    if fold.rescale is None or shift is None:
        return summary.sums
    return fold.rescale(summary, shift, row, math)


def merge(fold: Fold, first: Summary, second: Summary, row: Row, math: Math) -> Summary:
    """The summary of two disjoint sets of classes."""
    shift = jax.tree.map(jnp.maximum, first.shift, second.shift)
    restated = (restate(fold, part, shift, row, math) for part in (first, second))
    return Summary(shift, jax.tree.map(jnp.add, *restated))


def merge_stacked(fold: Fold, parts: Summary, row: Row, math: Math) -> Summary:
    """`merge` for any number of summaries, stacked along their first axis."""
    shift = jax.tree.map(lambda shifts: shifts.max(0), parts.shift)
    sums = jax.vmap(lambda part: restate(fold, part, shift, row, math))(parts)
    return Summary(shift, jax.tree.map(_pairwise_sum, sums))


def _pairwise_sum(parts: Array) -> Array:
    """In one order for any number of rows. XLA chooses a reduction's order by the array's size."""
    half = len(parts) // 2
    if half == 0:
        return parts[0]
    total = _pairwise_sum(parts[:half] + parts[half : 2 * half])
    return total + parts[-1] if len(parts) % 2 else total
