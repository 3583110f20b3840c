"""Calls inside the caller's own `shard_map` or `pmap`, where the arrays are shards already."""

from jax import lax

from jaxloss._inputs.table import Inputs, Per, described, is_parameter, public_name
from jaxloss._layout.split import CLASSES, Split
from jaxloss_kernels.varying import varying_axes


def check_shards(split: Split, inputs: Inputs) -> None:
    """Raises unless the arrays can be the shards of `split`, with gradients that are right."""
    varying = {name: varying_axes(x) for name, x in inputs.items()}
    for axis in split.names:
        splits_classes = axis in split(CLASSES)
        if axis not in varying_axes(lax.axis_index(axis)):
            if splits_classes:
                raise ValueError(
                    f"layout splits the classes over {axis!r}, which pmap, vmap or check_vma=False "
                    "has mapped: there a gradient would be off by the number of shards. Use "
                    "jax.shard_map with check_vma=True, or jaxloss.parallelize"
                )
        elif lax.axis_size(axis) > 1:
            over_axis = {name for name in inputs if axis in varying[name]}
            if splits_classes:
                _check_classes(axis, over_axis, inputs)
            else:
                _check_rows(axis, over_axis)


def _check_rows(axis: str, varying: set[str]) -> None:
    if "denominator" in varying:
        raise ValueError(
            f"denominator varies over mesh axis {axis!r}, but must be global; "
            f"pass jax.lax.psum(denominator, {axis!r})"
        )
    if all(map(is_parameter, varying)):
        raise ValueError(
            f"layout splits the rows over mesh axis {axis!r}, but they are the same on all its "
            "devices; name it in shard_map's in_specs, or leave it out of the layout"
        )


def _check_classes(axis: str, varying: set[str], inputs: Inputs) -> None:
    for name in inputs:
        if described(name).scores and name not in varying:
            raise ValueError(
                f"layout splits the classes over mesh axis {axis!r}, but {public_name(name)} is "
                "the same on all its devices; name it in shard_map's in_specs, or leave it out of "
                "the layout"
            )
    # Gathered hidden states are typed as varying, and their gradient is right as it is.
    for name in sorted(varying):
        if described(name).per in (Per.CALL, Per.ROW, Per.SHARED):
            raise ValueError(
                f"{public_name(name)} varies over mesh axis {axis!r}, which splits the classes; "
                "every class shard needs the same one, so leave that axis out of its in_specs"
            )
