"""Padding a head's classes, because a GPU's fast matmuls need rows that start on 16 bytes."""

import jax.numpy as jnp
from jax import lax

from jaxloss_kernels.operands import LABELS
from jaxloss_kernels.sizes import resized
from jaxloss_kernels.source import Arrays, Job

ALIGNED_CLASSES = 8
PADDED_CLASSES = 64  # a whole cache line, for no more work
FEWEST_PADDED_CLASSES = 256  # a narrower matmul is bound by reading the hidden states


def aligned(classes: int) -> int:
    if classes < FEWEST_PADDED_CLASSES:
        return classes
    return classes + -classes % PADDED_CLASSES if classes % ALIGNED_CLASSES else classes


def pad_classes(job: Job, class_axes: dict[str, int]) -> Job:
    """The same job on an aligned number of classes. `class_axes` names the arrays to pad."""
    classes = job.arrays["head"].shape[class_axes["head"]]
    arrays, row = dict(job.arrays), dict(job.row)
    for name in sorted(class_axes.keys() & arrays.keys()):
        axis = class_axes[name]
        arrays[name] = resized(arrays[name], axis, aligned(arrays[name].shape[axis]))
    if (extra := aligned(classes) - classes) == 0:
        return job._replace(arrays=arrays)
    row["num_classes"] = jnp.minimum(row.get("num_classes", classes), jnp.int32(classes))
    for name in filter(row.__contains__, LABELS):
        # A label among a later device's classes must stay beyond this one's.
        row[name] = jnp.where(row[name] < classes, row[name], row[name] + extra)
    return job._replace(arrays=arrays, row=row)


def cropped(gradients: Arrays, job: Job) -> Arrays:
    """Gradients cut back to the shapes of the unpadded job's arrays."""
    return gradients | {
        name: lax.slice(gradient, (0,) * gradient.ndim, job.arrays[name].shape)
        for name, gradient in gradients.items()
        if name in job.arrays
    }
