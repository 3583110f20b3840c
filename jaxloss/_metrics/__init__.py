"""Running loss and accuracy, merged over steps and devices. Pickles look for `Metrics` here."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxloss._inputs import checks as check
from jaxloss._inputs.labels import narrowed
from jaxloss._inputs.table import Inputs, Per
from jaxloss._layout import MeshLayout, checked_layout
from jaxloss._layout.distribute import distribute
from jaxloss._layout.shards import Shards
from jaxloss._metrics.wide_sums import (
    add_counts,
    add_sums,
    count_value,
    group_totals,
    sum_value,
    widen,
)
from jaxloss._stats import RowStats
from jaxloss_kernels.arithmetic.ranking import UNRANKED
from jaxloss_kernels.product import nan_where

_ANY_TOP_K, _MIXED_TOP_K = 0, -1
_SUMS = ("weight", "loss", "correct", "top_k_correct", "label_probability")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Metrics:
    """Totals from which `compute` gives means. A pytree of arrays, fit for a carry or a checkpoint.

    >>> logits, labels = jnp.array([[2.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])
    >>> _, stats = jaxloss.cross_entropy(logits, labels, return_stats=True)
    >>> total = jaxloss.Metrics.empty().merge(jaxloss.Metrics.from_stats(stats))
    >>> print(total.compute()["accuracy"])
    0.5

    The fields, in this order, are a stored format. All but `top_k` have shape `[2]`, or
    `[2, num_groups]`. Stacking by `vmap`, `scan` or `pmap` puts axes before those.

    Attributes:
        count: The number of rows, as uint32 words: `count[0] * 2**32 + count[1]`.
        weight: Their total weight, as float32 parts: `weight[0] + weight[1]`.
        loss, correct, top_k_correct, label_probability: Weighted totals, in parts like `weight`.
        top_k: An int32 scalar; 0 if nothing was scored yet, -1 if different ones were merged.
    """

    count: Array
    weight: Array
    loss: Array
    correct: Array
    top_k_correct: Array
    label_probability: Array
    top_k: Array

    @classmethod
    def empty(cls, num_groups: int | None = None) -> Self:
        """Metrics of no rows, which merge with any `top_k`."""
        shape = (2,) if num_groups is None else (2, _positive("num_groups", num_groups))
        sums = {name: jnp.zeros(shape, jnp.float32) for name in _SUMS}
        return cls(count=jnp.zeros(shape, jnp.uint32), top_k=jnp.int32(_ANY_TOP_K), **sums)

    @classmethod
    def from_stats(
        cls,
        stats: RowStats,
        *,
        top_k: int = 5,
        groups: ArrayLike | None = None,
        num_groups: int | None = None,
        weighted: bool = True,
        layout: MeshLayout | None = None,
    ) -> Self:
        """Scores the rows of one step. An invalid one that counts makes its group's means NaN.

        Metrics are for logging, and carry no gradient.

        Args:
            stats: From a call with `return_stats=True`.
            top_k: A row counts towards `top_k_accuracy` if fewer classes come before its label.
            groups: An integer per row. Rows outside `[0, num_groups)` are in no group.
            num_groups: Static, and needed with `groups`.
            weighted: Whether rows count by `stats.weight`, which leaves out those of weight 0.
            layout: As given to the loss, so that the totals cover all devices.
        """
        if not isinstance(stats, RowStats):
            raise TypeError(f"stats must be a RowStats, got {type(stats).__name__}")
        if (groups is None) != (num_groups is None):
            raise ValueError("groups and num_groups must be given together")
        inputs = {name: getattr(stats, name) for name in ("loss", "log_prob", "rank", "valid")}
        if weighted:
            inputs["weights"] = stats.weight
        if groups is not None:
            num_groups = _positive("num_groups", num_groups)
            ids = check.shaped(
                "groups", check.array("groups", groups), stats.loss.shape, "one per row"
            )
            if ids.dtype.kind not in "biu":
                raise TypeError(f"groups must be integers, got {ids.dtype}")
            inputs["groups"] = narrowed(ids.astype("int32") if ids.dtype == bool else ids)
        layout = layout and checked_layout(layout)
        return cls(
            **_score(_positive("top_k", top_k), num_groups, layout, jax.lax.stop_gradient(inputs))
        )

    def merge(self, other: Self) -> Self:
        """The metrics of both sets of rows."""
        if not isinstance(other, Metrics):
            raise TypeError(f"other must be a Metrics, got {type(other).__name__}")
        if self._num_groups != other._num_groups:
            raise ValueError(
                f"cannot merge Metrics with num_groups={self._num_groups} and {other._num_groups}"
            )
        stacks = np.shape(self.top_k), np.shape(other.top_k)
        if stacks[0] != stacks[1]:
            raise ValueError(f"cannot merge Metrics stacked to shapes {stacks[0]} and {stacks[1]}")
        return _merge(self, other)

    @property
    def _num_groups(self) -> int | None:
        return self.count.shape[-1] if self.count.ndim > np.ndim(self.top_k) + 1 else None

    def compute(self) -> dict[str, Any]:
        """The means and `count`, as NumPy values of shape `[*stack, groups]`. Runs on the host.

        The keys are `loss`, `perplexity`, `accuracy`, `top_k_accuracy`, `label_probability` and
        `count`. With no rows, the means are NaN.
        """
        held = jax.device_get(self)
        stacked = np.ndim(held.top_k)
        pairs = {name: np.moveaxis(getattr(held, name), stacked, 0) for name in ("count", *_SUMS)}
        mixed = np.expand_dims(held.top_k, -1) < 0 if self._num_groups else held.top_k < 0
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            means = {name: sum_value(pairs[name]) / sum_value(pairs["weight"]) for name in _SUMS}
            return {
                "loss": means["loss"],
                "perplexity": np.exp(means["loss"]),
                "accuracy": means["correct"],
                "top_k_accuracy": means["top_k_correct"] * np.where(mixed, np.nan, 1.0),
                "label_probability": means["label_probability"],
                "count": count_value(pairs["count"]),
            }

    def __repr__(self) -> str:
        leaves = {field.name: getattr(self, field.name) for field in fields(self)}
        concrete = all(
            isinstance(leaf, Array | np.ndarray | np.generic)
            and not isinstance(leaf, jax.core.Tracer)
            for leaf in leaves.values()
        )
        if not concrete:
            return f"Metrics({', '.join(f'{name}={leaf!r}' for name, leaf in leaves.items())})"
        values, top_k = self.compute(), np.asarray(self.top_k)

        def line(index: tuple[int, ...]) -> str:
            loss, perplexity, accuracy, top, probability, count = (
                value[index] for value in values.values()
            )
            stack, group = index[: top_k.ndim], index[top_k.ndim :]
            names = [str(list(stack))] * bool(stack) + [f"group {each}" for each in group]
            return (
                f"{' '.join(names) + ': ' if names else ''}loss {loss:.4g}, "
                f"perplexity {perplexity:.4g}, accuracy {accuracy:.2%}, "
                f"top-{top_k[stack] if top_k[stack] > 0 else 'k'} accuracy {top:.2%}, "
                f"label probability {probability:.4g}, count {count}"
            )

        return "\n".join(map(line, np.ndindex(values["count"].shape)))


def _positive(name: str, value: Any) -> int:
    number = check.integer(name, value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}")
    return number


@partial(jax.jit, static_argnums=(0, 1, 2))
def _score(
    top_k: int, num_groups: int | None, layout: MeshLayout | None, inputs: Inputs
) -> dict[str, Array]:
    @jax.named_scope("jaxloss_metrics")
    def on_device(shards: Shards, rows: Inputs) -> dict[str, Array]:
        weight = rows.get("weights", jnp.ones_like(rows["loss"])).astype(jnp.float32)
        unsound = (rows["rank"] == UNRANKED) | jnp.isnan(rows["loss"])
        scored = (rows["valid"] | unsound) & (weight != 0)
        weight = nan_where(scored & unsound, jnp.where(scored, weight, 0))
        values = (
            1,
            rows["loss"],
            rows["rank"] == 0,
            rows["rank"] < top_k,
            jnp.exp(rows["log_prob"]),
        )
        terms = {
            name: weight * jnp.where(scored, jnp.float32(value), 0)
            for name, value in zip(_SUMS, values, strict=True)
        }
        terms["count"] = scored.astype(jnp.uint32)
        totals = {
            name: group_totals(x, rows.get("groups"), num_groups) for name, x in terms.items()
        }
        return shards.sum_over_batch(totals)

    totals = distribute(on_device, inputs, Per.CALL, layout)
    return jax.tree.map(widen, totals) | {"top_k": jnp.int32(top_k)}


@jax.jit
def _merge(first: Metrics, second: Metrics) -> Metrics:
    if first.top_k.ndim:
        return jax.vmap(_merge)(first, second)
    agreed = jnp.where(first.top_k == second.top_k, first.top_k, _MIXED_TOP_K)
    unset = (first.top_k == _ANY_TOP_K) | (second.top_k == _ANY_TOP_K)
    return Metrics(
        count=add_counts(first.count, second.count),
        top_k=jnp.where(unset, first.top_k + second.top_k, agreed),
        **{name: add_sums(getattr(first, name), getattr(second, name)) for name in _SUMS},
    )
