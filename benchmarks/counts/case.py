"""What describes a program to count, and its targets."""

from typing import Literal, NamedTuple

from jax import P

from benchmarks.cards import Card
from benchmarks.counts.programs import Program

Measure = Literal["moved", "kernels", "sent", "temporaries"]


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    spec: P = P()


class Target(NamedTuple):
    measure: Measure
    share: float = 1.0  # of the plain formula's, at most
    default_on: Card | None = None  # if it holds only for the default call on that card


class Split(NamedTuple):
    """A mesh of `data` by `model` devices, and how jaxloss can learn of it."""

    data: int
    model: int
    # "explicit" leaves the plain formula on Auto axes, where its users need not annotate it.
    told_by: Literal["auto", "layout", "explicit", "explicit for both", "in_shardings"]


class Case(NamedTuple):
    name: str
    program: Program
    arguments: tuple[Argument, ...]
    trained: int  # how many of the first arguments get a gradient
    targets: tuple[Target, ...]
    split: Split | None = None

    def __str__(self) -> str:
        return f"{self.name} {'grad' if self.trained else 'value'}"
