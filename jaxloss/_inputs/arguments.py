"""Collecting a loss's inputs, each checked against the rows and classes that its scores have."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxloss._inputs import checks as check
from jaxloss._inputs.axes import class_width, row_shape
from jaxloss._inputs.checks import Checked, on_host
from jaxloss._inputs.table import IGNORED, Inputs, Per, described
from jaxloss._layout import MeshLayout, total_classes

Reduction = Literal["none", "sum", "mean"]


@dataclass
class Arguments:
    inputs: Inputs
    shape: tuple[int, ...]  # of the logits, whether or not they exist
    axes: tuple[int, ...]  # their class axes
    layout: MeshLayout | None

    @classmethod
    def held(cls, name: str, scores: Any, axis: Any, where: Any, layout: MeshLayout | None) -> Self:
        """For scores that the caller holds."""
        scores = check.floating(name, scores)
        mask = {} if where is None else {"where": check.class_mask(where, scores.shape)}
        axes = check.class_axes(axis, name, scores.shape)
        return cls({name: scores, **mask}, scores.shape, axes, layout)

    @classmethod
    def projected(
        cls,
        hidden: Any,
        head: Any,
        bias: Any,
        transposed: bool,
        layout: MeshLayout | None,
        prefix: str = "",
    ) -> Self:
        """For the logits `hidden @ head + bias`."""
        names = [prefix + name for name in ("hidden", "head", "bias", "transpose_head")]
        hidden, head = check.floating(names[0], hidden), check.floating(names[1], head)
        if hidden.ndim == 0:
            raise ValueError(f"{names[0]} must have shape [..., H], got a scalar")
        *rows, size = hidden.shape
        if head.ndim != 2 or head.shape[1 if transposed else 0] != size:
            raise ValueError(
                f"{names[1]} must have shape [{size}, V], or [V, {size}] with {names[3]}=True, to "
                f"fit {names[0]} of shape {hidden.shape}; got {head.shape} with "
                f"{names[3]}={transposed}"
            )
        width = head.shape[0 if transposed else 1]
        if width == 0:
            raise ValueError(f"{names[1]} must have at least one class, got shape {head.shape}")
        if any(map(is_symbolic_dim, head.shape)):
            raise ValueError(
                f"{names[1]} must have a fixed shape, from which its tiles are planned, got "
                f"{head.shape}; export with symbolic rows only, or call the loss on `hidden @ head`"
            )
        arguments = cls({}, (*rows, width), (len(rows),), layout)
        arguments.put(names[0], hidden)
        arguments.put(names[1], head)
        arguments.add(**{names[2]: None if bias is None else check.floating(names[2], bias)})
        return arguments

    @property
    def rows(self) -> tuple[int, ...]:
        return row_shape(self.shape, self.axes)

    @property
    def width(self) -> int:
        return class_width(self.shape, self.axes)

    @property
    def classes(self) -> int:
        """Over all devices."""
        return total_classes(self.width, self.layout)

    @property
    def known_classes(self) -> int:
        """Those that are not padding, as far as the host can tell."""
        limit = self.inputs.get("num_classes", self.classes)
        return int(limit) if isinstance(limit, np.ndarray | np.generic) else self.classes

    def put(self, name: str, value: Checked) -> None:
        frozen = described(name).gradient == "none" and not on_host(value)
        self.inputs[name] = lax.stop_gradient(value) if frozen else value

    def add(self, num_classes: Any = None, **options: Any) -> None:
        """Checks each option as the table describes it, and keeps it unless it is the default."""
        if num_classes is not None:
            self._limit_classes(check.one_integer("num_classes", num_classes))
        shapes = {Per.CALL: (), Per.ROW: self.rows, Per.CLASS: (self.width,)}
        for name, value in options.items():
            entry = described(name)
            if value is entry.default or (type(value) in (int, float) and value == entry.default):
                continue
            value = check.array(name, value)
            shape, meaning = shapes[entry.per], entry.per.value
            if entry.or_one:
                shape, meaning = shape if value.ndim else (), f"{meaning}, or else one number"
            checked = check.real(name, value, shape, meaning)
            if entry.valid and on_host(checked):
                if not checked.ndim and not entry.valid.holds(checked):
                    raise ValueError(f"{name} must be {entry.valid.words}, got {value}")
                checked = checked.astype(np.float64)
            self.put(name, checked)

    def known_to_count(self, like: Checked | None = None) -> Any:
        """Rows that are not dropped, as far as can be told without waiting for a device.

        The result broadcasts to `like`, which may have an axis more.
        """
        given = {n: x for n, x in self.inputs.items() if n in ("weights", "label", "listed")}
        counts: Any = np.True_
        for name, x in given.items():
            own = x != (0 if name == "weights" else IGNORED) if on_host(x) else np.False_
            counts = counts & (own.any(-1) if name == "listed" and own.ndim else own)
        return counts[..., None] if like is not None and like.ndim > len(self.rows) else counts

    def finished(self) -> Inputs:
        """The inputs, once each row's options are checked, as only counted rows' are."""
        for name, x in self.inputs.items():
            if not (valid := described(name).valid) or not on_host(x) or not x.ndim:
                continue
            if (wrong := x[~valid.holds(x) & self.known_to_count()]).size:
                raise ValueError(f"{name} must be {valid.words}, got {wrong[0]}")
        return self.inputs

    def _limit_classes(self, limit: Checked) -> None:
        if not on_host(limit) or is_symbolic_dim(self.classes):
            self.put("num_classes", jnp.asarray(limit))
        elif not 0 < limit <= self.classes:
            raise ValueError(
                f"num_classes must be between 1 and the {self.classes} columns, got {limit}"
            )
        elif limit < self.classes:
            self.put("num_classes", limit.astype(np.int32))

    def weigh(self, reduction: Any, denominator: Any, **weights: Any) -> None:
        check.choice("reduction", reduction, get_args(Reduction))
        if denominator is not None and reduction != "mean":
            raise ValueError(f"denominator needs reduction='mean', got reduction={reduction!r}")
        self.add(denominator=denominator, **weights)
        for name in weights:
            value = self.inputs.get(name, np.True_)
            if reduction == "mean" and denominator is None and on_host(value) and (value < 0).any():
                raise ValueError(
                    f"{name} must not be negative in a mean, got {value.min()}; "
                    "give a denominator or use reduction='sum'"
                )
