"""The gradients of a head with few classes.

Its cost is that of reading the hidden states. So its logits are one tile, no row is moved, and the
states are copied only if they hold something that must be kept out.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss_kernels.arithmetic.objective import Measured
from jaxloss_kernels.bits import slice_along
from jaxloss_kernels.branching import everywhere, rarely
from jaxloss_kernels.head.chunks import only_rows
from jaxloss_kernels.head.projection import ClassTile, common_type, scan_tiles
from jaxloss_kernels.head.sweep import Setup, Sweep
from jaxloss_kernels.source import Arrays, Names, Seeds
from jaxloss_kernels.varying import zeros_of

# Beyond this, the logits' bytes hide those of the hidden states.
MOST_CLASSES_PER_FEATURE = 8
# A branch waits for the device, which takes about as long as copying this many numbers.
FEWEST_STATES_TO_BRANCH = 2**22
BLOCKS = 64


def fits(setup: Setup) -> bool:
    states = setup.hidden["logits"]
    whole = setup.plan[:2] == (setup.job.row["counted"].size, setup.student.classes)
    few = setup.student.classes <= MOST_CLASSES_PER_FEATURE * states.shape[-1]
    # Float16 scales its operands, and so copies them anyway.
    scaled = jnp.float16 in (states.dtype, setup.operand_type)
    if setup.job.engine.backend.on_cpu:
        # There only the branch saves anything, and bfloat16 would be copied into it.
        few = few and _branches(states) and jnp.bfloat16 not in (states.dtype, setup.operand_type)
    return whole and few and not scaled


def _branches(states: Array) -> bool:
    return not jax.export.is_symbolic_dim(states.size) and states.size >= FEWEST_STATES_TO_BRANCH


def at_once(setup: Setup, seeds: Seeds, wanted: Names) -> tuple[Measured, Arrays]:
    """What `chunks_outside` gives."""
    sweep, student, states = Sweep(setup, setup.hidden), setup.student, setup.hidden["logits"]
    tile, features = ClassTile(0, 0, student.classes, None), states.shape[-1]
    measured, row, live, written = sweep.measure_ahead(setup.job.row, seeds)
    found = sweep.parts(states, tile, row, wanted - {"hidden", "head"}, written)
    gradient = found.pop("logits")

    def of_head(states: Array) -> Arrays:
        return student.gradients(states, tile, row, gradient, wanted & {"head"})

    def of_states() -> Arrays:
        # Nothing is added to this gradient, so no float32 copy of it need exist.
        in_own_type = replace(student, dtype=common_type(setup.job.arrays["hidden"], gradient))
        return in_own_type.gradients(states, tile, row, gradient, wanted & {"hidden"})

    def guarded(size: int) -> Arrays:
        """The states are cleaned `size` features at a time, which takes little room."""

        def add_block(total: Arrays, block: ClassTile) -> tuple[Arrays, None]:
            part = of_head(only_rows(live, slice_along(states, block.start, block.size, -1)))
            update = partial(
                lax.dynamic_update_slice_in_dim,
                start_index=block.start,
                axis=1 - student.class_axis,
            )
            return jax.tree.map(update, total, part), None

        empty = jax.tree.map(zeros_of, jax.eval_shape(of_head, states))
        heads, _ = scan_tiles(add_block, empty, features, size)
        return heads | jax.tree.map(partial(only_rows, live), of_states())

    if not _branches(states):
        products = guarded(features)
    else:
        # One class's logits meet every number of the states, and one row's those of the head.
        logits = sweep.logits(tile, row)["logits"]
        edges = logits[..., 0], logits[(0,) * (logits.ndim - 1)]
        sound = everywhere(jnp.isfinite(edges[0]).all() & jnp.isfinite(edges[1]).all())
        products = lax.cond(
            sound,
            lambda: of_head(states) | of_states(),
            rarely(partial(guarded, -(-features // BLOCKS))),
        )
    return measured, found | {name: x.astype(student.dtype) for name, x in products.items()}
