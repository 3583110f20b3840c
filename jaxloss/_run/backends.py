"""Which back end runs a call."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, Literal, Self

import jax
from jax.sharding import AbstractMesh

from jaxloss._layout.observed import TracedHead, observe
from jaxloss._layout.shards import Shards
from jaxloss._layout.split import CLASSES, Split
from jaxloss._primitives.chosen_late import Function, chosen_late
from jaxloss._primitives.program import Program
from jaxloss._run.partition import on_each_device
from jaxloss_kernels.cpu import CpuBackend
from jaxloss_kernels.differentiable import DifferentiableBackend
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.flat import Flat
from jaxloss_kernels.fusing import FusingBackend
from jaxloss_kernels.tiles import Backend
from jaxloss_kernels.xla import XlaBackend

Implementation = Literal["auto", "xla", "pallas", "gpu_interpret", "tpu_interpret"]

_FAMILIES = {"cuda": "gpu", "tpu": "tpu"}
_NEEDS_SHARDS = (
    "a kernel would gather arrays whose split it cannot see, as over Auto mesh axes; "
    "name those axes in layout=, or use implementation='auto'"
)
_NEEDS_ACCELERATOR = (
    "implementation='pallas' needs an NVIDIA GPU or a TPU; on this platform use 'auto', 'xla', "
    "'gpu_interpret' or 'tpu_interpret'"
)


def _family(name: str) -> ModuleType:
    return importlib.import_module(f"jaxloss_kernels.{name}")


def _kernels(family: str, **options: bool) -> Backend:
    kernels = getattr(_family(family), f"{family.title()}Backend")(**options)
    return Flat(kernels, one_pass=family == "gpu")


def _are_hopper(devices: Sequence[Any]) -> bool:
    return all(getattr(device, "compute_capability", None) == "9.0" for device in devices)


@dataclass(frozen=True)
class Dispatch:
    """Runs a function of an `Engine` with the right one for the program it is lowered into."""

    implementation: Implementation
    kind: str | None  # of call, for `is_faster`
    logits: jax.ShapeDtypeStruct  # this device's, with the classes last
    shards: Shards
    axis: int = -1  # negative: where the caller had the classes
    tiled: bool = False  # whether a pass sees only a tile of the logits

    @property
    def backward(self) -> Self:
        """A backward pass over held logits fuses with its neighbours, as no kernel does."""
        return self if self.tiled else replace(self, kind=None)

    @property
    def _matrix(self) -> jax.ShapeDtypeStruct:
        *rows, classes = self.logits.shape
        return jax.ShapeDtypeStruct((math.prod(rows), classes), self.logits.dtype)

    def _engine(self, backend: Backend) -> Engine:
        return Engine(backend, self.shards if self.shards.classes else None, self.shards.automatic)

    @property
    def plain(self) -> Engine:
        return self._engine(DifferentiableBackend())

    @property
    def _may_prefer_gpu_kernel(self) -> bool:
        """Whether "auto" takes it, as far as tracing can tell: only where it measured faster."""
        if self.implementation != "auto" or self.shards.automatic or self.kind is None:
            return False
        if self.axis != -1:
            return False  # the kernel would need the logits transposed
        if not _are_hopper(jax.local_devices()):
            return False
        gpu = _family("gpu")
        return not gpu.refusal(self._matrix) and gpu.is_faster(self.kind, self._matrix)

    @property
    def expects_gpu_kernel(self) -> bool:
        """Whether to shape the call for the GPU kernel, before the platform is known for sure."""
        named = self.implementation == "pallas" and jax.default_backend() != "tpu"
        return named or self.implementation == "gpu_interpret" or self._may_prefer_gpu_kernel

    def _refusal(self, family: str) -> str | None:
        reason = _NEEDS_SHARDS if self.shards.automatic else _family(family).refusal(self._matrix)
        return reason and f"implementation={self.implementation!r} cannot run this call: {reason}"

    def _xla(self, platform: str | None) -> Backend:
        if platform == "cpu":
            whole_rows = not self.tiled and not self.shards.classes
            return CpuBackend(self.axis, whole_rows=whole_rows, automatic=self.shards.automatic)
        return FusingBackend(self.axis) if platform == "cuda" else XlaBackend(self.axis)

    def _backend(self, program: Program) -> Backend:
        in_place = program.origin == "donated" and not self.tiled
        if self.implementation == "pallas" and self.logits.size:
            if program.platform not in _FAMILIES:
                raise ValueError(_NEEDS_ACCELERATOR)
            if refusal := self._refusal(_FAMILIES[program.platform]):
                raise ValueError(refusal)
            return _kernels(_FAMILIES[program.platform], in_place=in_place)
        # A kernel is compiled for one card, and reads only what is stored.
        fits = program.platform == "cuda" and not program.exported
        fits &= self.tiled or program.origin != "computed"
        cards = [device for device in program.devices if device.platform == "gpu"]
        if fits and self._may_prefer_gpu_kernel and _are_hopper(cards):
            return _kernels("gpu", in_place=in_place)
        return self._xla(program.platform)

    def _on_shards(self, split: Split, mesh: AbstractMesh) -> Self:
        """For each device's part of arrays that the compiler has split."""
        roles = (*range(self.logits.ndim - 1), CLASSES)
        shape = [
            n // split.ways(role, mesh) for role, n in zip(roles, self.logits.shape, strict=True)
        ]
        shards = Shards(self.shards.batch + split.batch, self.shards.classes + split(CLASSES))
        return replace(self, logits=jax.ShapeDtypeStruct(shape, self.logits.dtype), shards=shards)

    def _form(
        self,
        function: Function,
        usual: Backend,
        head: TracedHead | None,
        program: Program,
        like: Any,
    ) -> Function | None:
        """`function` with its engine for this program, or None if the `usual` one will do."""
        automatic = program.splits > 1
        seen = observe(program.module, head) if automatic and head else None
        if head and seen and seen.split and seen.divides and not program.mapped:
            local = self._on_shards(seen.split, seen.mesh)
            of_part = partial(function, local._engine(local._backend(program)))
            return partial(on_each_device, of_part, seen.split, seen.mesh, head, like)
        automatic &= seen is None or seen.split is not None
        whole = replace(self, shards=replace(self.shards, automatic=automatic))
        engine = whole._engine(whole._backend(program))
        if automatic and self.tiled and (seen is None or seen.splits_head):
            return partial(function, replace(engine, split_head=True))
        return None if (whole, engine.backend) == (self, usual) else partial(function, engine)

    def __call__(
        self,
        function: Function,
        operands: Sequence[Any],
        optional: Sequence[Any] = (),
        head: TracedHead | None = None,
    ) -> Any:
        """`function(engine, *operands, *optional)`. See `chosen_late` for what is optional.

        A `Pass` of the fused head describes its `head`, so that it can be split.
        """
        if self.implementation.endswith("_interpret") and self.logits.size:
            family = self.implementation.removesuffix("_interpret")
            if refusal := self._refusal(family):
                raise ValueError(refusal)
            return function(self._engine(_kernels(family, interpret=True)), *operands, *optional)
        if self.implementation == "pallas" and self.logits.size:
            refusals = [self._refusal(family) for family in _FAMILIES.values()]
            if all(refusals):
                raise ValueError(refusals[0])

        usual = self._xla("cuda" if jax.default_backend() == "gpu" else jax.default_backend())
        choose = partial(self._form, function, usual, head)
        run = partial(chosen_late, choose, partial(function, self._engine(usual)))
        if self.implementation == "pallas" and jax.config.jax_disable_jit:
            with jax.disable_jit(False):  # a kernel exists only once it is lowered
                return jax.jit(run)(operands, optional)
        return run(operands, optional)
