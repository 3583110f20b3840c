"""The XLA back end as tuned for CPUs."""

from jaxloss_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
