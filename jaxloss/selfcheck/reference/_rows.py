"""A row's distribution and targets, and the reduction over rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Gradients = dict[str, Array]
Result = tuple[Any, Callable[[Any], Gradients]]

# Absent classes and dropped rows pass through infinities and NaN before they are masked.
quiet = np.errstate(all="ignore")


def float64(x: Any) -> Array:
    return np.asarray(x).astype(np.float64)


@quiet
def times(factor: Any, x: Any) -> Array:
    """A product that is 0 wherever `factor` is, whatever `x` holds."""
    return np.where(factor == 0, 0.0, factor * x)


def as_option(per_row: Array, option: Array) -> Array:
    """The gradient of an option that is one number or has the rows' shape."""
    return per_row if option.ndim else per_row.sum()


def finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0.0)


class Distribution:
    """The softmax of masked, capped and tempered logits."""

    @quiet
    def __init__(
        self,
        logits: Any,
        where: Any = None,
        num_classes: int | None = None,
        softcap: Any = None,
        temperature: Any = 1.0,
        exclude: Any = None,
    ) -> None:
        x = float64(logits)
        self.columns = np.arange(x.shape[-1])
        self.present = (x != -np.inf) & np.asarray(True if where is None else where)
        self.present &= self.columns < (x.shape[-1] if num_classes is None else num_classes)
        for ids in [] if exclude is None else np.moveaxis(np.asarray(exclude), -1, 0):
            self.present &= self.columns != ids[..., None]
        x = np.where(self.present, np.where(x == np.inf, np.nan, x), 0.0)

        self.temperature = float64(temperature)
        capped, self.slope, self.by_softcap = x, np.ones_like(x), np.zeros_like(x)
        if softcap is not None:
            ratio = x / float64(softcap)
            capped, self.slope = float64(softcap) * np.tanh(ratio), np.cosh(ratio) ** -2
            self.by_softcap = np.tanh(ratio) - ratio * self.slope
        top = finite(capped.max(-1, keepdims=True, where=self.present, initial=-np.inf))
        self.z = np.where(self.present, (capped - top) / self.temperature[..., None], -np.inf)
        self.peak = top[..., 0] / self.temperature

        # The largest term is exactly 1. Leaving it to log1p keeps small losses accurate.
        others = self.present & (self.columns != self.z.argmax(-1, keepdims=True))
        log_sum = np.log1p(np.exp(self.z).sum(-1, where=others, keepdims=True))
        self.logsumexp = self.peak + self.z.max(-1) + log_sum[..., 0]
        log_sum = np.where(np.isnan(x).any(-1, keepdims=True), np.nan, log_sum)
        self.log_p = np.where(self.present, self.z - log_sum, -np.inf)
        self.p = np.exp(self.log_p)
        self.entropy = -times(self.p, self.log_p).sum(-1)

    @quiet
    def pull(self, d_log_p: Array, d_logsumexp: Any = 0.0) -> Gradients:
        rest = d_log_p.sum(-1, keepdims=True) - d_log_p - np.expand_dims(d_logsumexp, -1)
        # d_log_p - p * sum(d_log_p), with 1 - p taken without cancellation.
        d_z = times(d_log_p, -np.expm1(self.log_p)) - times(rest, self.p)
        d_capped = times(d_z, 1 / self.temperature[..., None])
        by_gaps = times(d_z, np.where(self.present, self.z, 0.0)).sum(-1)
        by_temperature = times(by_gaps + times(d_logsumexp, self.peak), -1 / self.temperature)
        return {
            "logits": times(d_capped, self.slope),
            "softcap": times(d_capped, self.by_softcap).sum(),
            "temperature": as_option(by_temperature, self.temperature),
        }


def reduced(losses: Array, weights: Array, reduction: str, denominator: Any) -> Result:
    weighted = times(weights, losses)
    divisor = float64(1.0)
    if reduction == "mean":
        divisor = weights.sum() if denominator is None else float64(denominator)
    scale = 1 / divisor if divisor else 0.0
    value = weighted if reduction == "none" else times(scale, weighted.sum())

    def pull(cotangent: Any) -> Gradients:
        d_weighted = float64(cotangent) * scale
        d_divisor = -times(d_weighted, value).sum() if reduction == "mean" else float64(0.0)
        d_weights = times(d_weighted, losses) + (d_divisor if denominator is None else 0.0)
        d_weights = np.where((weights == 0) & ~np.isfinite(losses), 0.0, d_weights)
        return {"losses": d_weighted * weights, "weights": d_weights, "denominator": d_divisor}

    return value, pull


def dense(labels: Any, width: int, ignore_index: int | None) -> Array:
    """Dense targets, all zero in ignored rows."""
    if not np.issubdtype(np.asarray(labels).dtype, np.integer):
        return float64(labels)
    ids = np.asarray(labels).astype(np.int64)[..., None]
    return float64((ids == np.arange(width)) & (ids != ignore_index))
