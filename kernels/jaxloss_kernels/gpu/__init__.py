"""The NVIDIA back end: one Pallas kernel, compiled by Mosaic GPU, that runs any row pass."""

from jaxloss_kernels.gpu.backend import GpuBackend
from jaxloss_kernels.gpu.support import is_faster, refusal

__all__ = ["GpuBackend", "is_faster", "refusal"]
