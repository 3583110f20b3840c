"""Compiles a case's programs for a card, counts them and holds them against the targets."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from benchmarks.calls import with_gradients
from benchmarks.cards import A100, H100, Card, as_if_on
from benchmarks.counts.case import Argument, Case, Measure, Split, Target
from benchmarks.counts.programs import PLAIN, Formulas, ours
from benchmarks.counts.reader import count
from jaxloss import MeshLayout

IMPLEMENTATIONS = ("xla", "auto")
_ONE_CARD = Split(1, 1, "in_shardings")


class Figures(NamedTuple):
    moved: int
    kernels: int
    sent: int
    temporaries: int
    has_kernel: bool  # of jaxloss's own


class Result(NamedTuple):
    case: Case
    card: Card
    plain: Figures
    ours: dict[str, Figures]  # by implementation

    def share(self, implementation: str, measure: Measure) -> float:
        """To two decimals, and of at least a MiB, so that a few scalars decide nothing."""
        least = 2**20 if measure in ("sent", "temporaries") else 1
        mine, plain = (getattr(each, measure) for each in (self.ours[implementation], self.plain))
        return round(max(mine, least) / max(plain, least), 2)

    @property
    def targets(self) -> list[Target]:
        return [target for target in self.case.targets if target.default_on in (None, self.card)]

    def misses(self, target: Target) -> dict[str, float]:
        """The shares that are above the target, by implementation."""
        held = ("auto",) if target.default_on else IMPLEMENTATIONS
        shares = {name: self.share(name, target.measure) for name in held}
        return {name: share for name, share in shares.items() if share > target.share}


def cards_for(case: Case) -> tuple[Card, ...]:
    return (H100,) if case.split else (A100, H100)


def _lower(case: Case, formulas: Formulas, devices: np.ndarray) -> jax.stages.Lowered:
    data, model, told_by = case.split or _ONE_CARD
    explicit = told_by == "explicit for both" or (told_by == "explicit" and formulas is not PLAIN)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    mesh = Mesh(devices.reshape(data, model), ("data", "model"), (kind, kind))
    unseen = told_by == "in_shardings"

    def shaped(argument: Argument) -> jax.ShapeDtypeStruct:
        sharding = None if unseen else NamedSharding(mesh, argument.spec)
        return jax.ShapeDtypeStruct(argument.shape, argument.dtype, sharding=sharding)

    function, arguments, options = partial(case.program, formulas), list(case.arguments), {}
    with contextlib.nullcontext() if unseen else jax.set_mesh(mesh):
        if case.trained:
            result: Any = jax.eval_shape(function, *map(shaped, arguments))
            function = with_gradients(function, case.trained)
            arguments.append(Argument(result.shape, result.dtype))
        shardings = tuple(NamedSharding(mesh, argument.spec) for argument in arguments)
        if case.trained:  # an optimiser needs each gradient split as its parameter is
            options["out_shardings"] = None, shardings[: case.trained]
        return jax.jit(function, in_shardings=shardings, **options).lower(*map(shaped, arguments))


def _figures(lowered: jax.stages.Lowered) -> Figures:
    compiled = lowered.compile()
    hlo, temporaries = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
    return Figures(*count(hlo), temporaries, 'custom_call_target="mosaic_gpu' in hlo)


def measure(case: Case, card: Card) -> Result:
    split, counted = case.split or _ONE_CARD, {}
    with as_if_on(card, split.data * split.model) as devices:

        def figures(formulas: Formulas) -> Figures:
            lowered = _lower(case, formulas, devices)
            text = lowered.as_text()
            if text not in counted:  # "auto" often is "xla"
                counted[text] = _figures(lowered)
            return counted[text]

        layout = MeshLayout("data", "model") if split.told_by == "layout" else None
        by_name = {n: figures(ours(implementation=n, layout=layout)) for n in IMPLEMENTATIONS}
        return Result(case, card, figures(PLAIN), by_name)
