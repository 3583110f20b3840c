"""The NVIDIA kernel as a back end."""

from jaxloss_kernels.pallas.backend import KernelBackend
from jaxloss_kernels.pallas.row_pass import PassResults, RowPass
from jaxloss_kernels.tiles import Operands


class GpuBackend(KernelBackend):
    def launch(self, row_pass: RowPass, operands: Operands) -> PassResults:
        # Mosaic is slow to import.
        from jaxloss_kernels.gpu.launch import launch

        return launch(row_pass, operands, self.interpret, self.in_place)
