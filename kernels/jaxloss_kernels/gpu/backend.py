"""The NVIDIA kernel as a back end."""

from jaxloss_kernels.pallas.backend import KernelBackend
from jaxloss_kernels.pallas.job import Job, Outputs
from jaxloss_kernels.tiles import Operands


class GpuBackend(KernelBackend):
    def launch(self, job: Job, operands: Operands) -> Outputs:
        # Mosaic is slow to import, and old versions of JAX lack parts of it.
        from jaxloss_kernels.gpu.launch import launch

        return launch(job, operands, self.interpret)
