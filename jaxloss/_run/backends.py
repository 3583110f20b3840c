"""Which back end runs a call."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxloss._layout.shards import Shards
from jaxloss_kernels.cpu import CpuBackend
from jaxloss_kernels.differentiable import DifferentiableBackend
from jaxloss_kernels.engine import Engine
from jaxloss_kernels.flat import Flat
from jaxloss_kernels.tiles import Backend
from jaxloss_kernels.xla import XlaBackend

Implementation = Literal["auto", "xla", "pallas", "gpu_interpret", "tpu_interpret"]

_FAMILIES = {"cuda": "gpu", "tpu": "tpu"}
_NEEDS_SHARDS = (
    "a kernel would gather arrays whose split it cannot see, as over Auto mesh axes; "
    "name those axes in layout=, or use implementation='auto'"
)


def _family(name: str) -> ModuleType:
    return importlib.import_module(f"jaxloss_kernels.{name}")


def _kernels(family: str, interpret: bool = False) -> Backend:
    kernels = getattr(_family(family), f"{family.title()}Backend")(interpret=interpret)
    return Flat(kernels, one_pass=family == "gpu")


@dataclass(frozen=True)
class Dispatch:
    """Runs a function of an `Engine` with the right one for the platform it is lowered for."""

    implementation: Implementation
    kind: str  # of call, for `is_faster`
    logits: jax.ShapeDtypeStruct  # this device's, with the classes last
    shards: Shards
    axis: int = -1  # negative: where the caller had the classes
    tiled: bool = False  # whether a pass sees only a tile of the logits

    @property
    def _matrix(self) -> jax.ShapeDtypeStruct:
        *rows, classes = self.logits.shape
        return jax.ShapeDtypeStruct((math.prod(rows), classes), self.logits.dtype)

    def _engine(self, backend: Backend) -> Engine:
        merge = self.shards.merge if self.shards.classes else None
        return Engine(backend, merge, self.shards.automatic)

    @property
    def plain(self) -> Engine:
        return self._engine(DifferentiableBackend())

    @property
    def prefers_gpu_kernel(self) -> bool:
        """Whether "auto" takes the GPU kernel: only where it was measured to be faster."""
        if self.implementation != "auto" or self.shards.automatic or self.logits.size == 0:
            return False
        if jax.export.is_symbolic_dim(self.logits.size):
            return False  # a kernel is planned for one size
        if self.axis != -1:
            return False  # the kernel would need the logits transposed
        devices = jax.local_devices()
        hopper = all(getattr(device, "compute_capability", None) == "9.0" for device in devices)
        gpu, kind = _family("gpu"), "head" if self.tiled else self.kind
        return hopper and not gpu.refusal(self._matrix) and gpu.is_faster(kind, self._matrix)

    @property
    def expects_gpu_kernel(self) -> bool:
        """Whether to shape the call for the GPU kernel, before the platform is known for sure."""
        named = self.implementation == "pallas" and jax.default_backend() != "tpu"
        return named or self.implementation == "gpu_interpret" or self.prefers_gpu_kernel

    def _refusal(self, family: str) -> str | None:
        reason = _NEEDS_SHARDS if self.shards.automatic else _family(family).refusal(self._matrix)
        return reason and f"implementation={self.implementation!r} cannot run this call: {reason}"

    def __call__(self, function: Callable[..., Any], *operands: Any) -> Any:
        def on(backend: Backend) -> Callable[..., Any]:
            return partial(function, self._engine(backend))

        if self.implementation in ("auto", "xla") or self.logits.size == 0:
            cpu = CpuBackend(self.axis, whole_rows=not self.tiled and not self.shards.classes)
            branches = {"cpu": on(cpu), "default": on(XlaBackend(self.axis))}
            if self.prefers_gpu_kernel:
                branches["cuda"] = on(_kernels("gpu"))
            return lax.platform_dependent(*operands, **branches)

        if self.implementation != "pallas":
            family = self.implementation.removesuffix("_interpret")
            if refusal := self._refusal(family):
                raise ValueError(refusal)
            return on(_kernels(family, interpret=True))(*operands)

        def refusing(reason: str) -> Callable[..., Any]:
            return lambda *operands: _refuse(on(XlaBackend())(*operands), reason)

        refusals = {platform: self._refusal(family) for platform, family in _FAMILIES.items()}
        if all(refusals.values()):
            raise ValueError(refusals["cuda"])
        branches = {
            platform: refusing(refusal) if refusal else on(_kernels(_FAMILIES[platform]))
            for platform, refusal in refusals.items()
        }
        elsewhere = refusing(
            "implementation='pallas' needs an NVIDIA GPU or a TPU; on this platform use 'auto', "
            "'xla', 'gpu_interpret' or 'tpu_interpret'"
        )
        return lax.platform_dependent(*operands, default=elsewhere, **branches)


def _refuse(results: Any, reason: str) -> Any:
    """Raises if lowered. The platform is not known before then."""
    return jax.tree.map(partial(_refuse_p.bind, reason=reason), results)


def _raise(*_: Any, reason: str) -> Any:
    raise ValueError(reason)


_refuse_p = Primitive("jaxloss_refuse")
_refuse_p.def_impl(_raise)
_refuse_p.def_abstract_eval(lambda result, reason: result)
mlir.register_lowering(_refuse_p, _raise)
batching.defvectorized(_refuse_p)
