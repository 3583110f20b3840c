"""The one `shard_map` of a call, which also takes in a mesh axis that splits a `vmap`'s batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from jaxloss._inputs.table import Inputs
from jaxloss._layout import AnyMesh, axis_names
from jaxloss._layout.nested import nested_shard_map
from jaxloss._primitives.batched_by import batched_by
from jaxloss_kernels.varying import varying_axes


class OnDevices(NamedTuple):
    local: Callable[[bool, Inputs], Any]  # is told whether other axes are left to the compiler
    mesh: AnyMesh
    axes: frozenset[str]
    in_specs: dict[str, PartitionSpec]
    out_specs: Any

    def as_it_stands(self, inputs: Inputs) -> Any:
        left = {*self.mesh.explicit_axes, *self.mesh.auto_axes} - self.axes
        local = partial(self.local, any(self.mesh.shape[name] > 1 for name in left))
        if not self.axes:
            return local(inputs)
        shard_map: Any = nested_shard_map if varying_axes(inputs) else jax.shard_map
        specs = {"in_specs": (self.in_specs,), "out_specs": self.out_specs}
        return shard_map(local, mesh=self.mesh, axis_names=self.axes, **specs)(inputs)

    def __call__(self, inputs: Inputs) -> Any:
        """Under `vmap`, JAX keeps the Explicit axis that splits the batch from `shard_map`."""
        if self.axes.issuperset(self.mesh.explicit_axes):
            return self.as_it_stands(inputs)
        return batched_by(self._with_vmap_inside, self.as_it_stands, inputs)

    def _with_vmap_inside(self, size: int, is_mapped: dict[str, bool], inputs: Inputs) -> Any:
        entry = next(
            jax.typeof(inputs[name]).sharding.spec[0] for name in inputs if is_mapped[name]
        )

        def led(spec: PartitionSpec) -> PartitionSpec:
            return spec.update(partitions=(entry, *spec.partitions))

        def local(automatic: bool, inputs: Inputs) -> Any:
            axes = {name: 0 if flag else None for name, flag in is_mapped.items()}
            return jax.vmap(partial(self.local, automatic), (axes,))(inputs)

        in_specs = {name: led(x) if is_mapped[name] else x for name, x in self.in_specs.items()}
        axes = self.axes.union(axis_names(entry))
        return OnDevices(local, self.mesh, axes, in_specs, jax.tree.map(led, self.out_specs))(
            inputs
        )
