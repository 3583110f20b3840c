"""The TPU back end: one pipelined Pallas kernel, compiled by Mosaic, that runs any row pass."""

from jaxloss_kernels.tpu.launch import TpuBackend
from jaxloss_kernels.tpu.support import refusal

__all__ = ["TpuBackend", "refusal"]
