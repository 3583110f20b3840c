"""Running a function on a mesh, given arrays that are on none."""

import functools
from collections.abc import Callable
from typing import Any, cast

from jax.sharding import Mesh

from jaxloss._functions.optax_names import WITH_LAYOUT
from jaxloss._layout import MeshLayout, PlacedLayout, checked_layout
from jaxloss._layout.split import Split, check_names


def parallelize[Function: Callable[..., Any]](
    function: Function, mesh: Mesh, layout: MeshLayout
) -> Function:
    """`function` for plain arrays of any size, which it pads and splits over `mesh`.

    >>> mesh = jax.make_mesh((jax.device_count(),), ("model",))
    >>> loss = jaxloss.parallelize(jaxloss.cross_entropy, mesh, jaxloss.MeshLayout(classes="model"))
    >>> print(f"{loss(jnp.zeros((5, 3)), jnp.zeros(5, int)):.6f}")
    1.098612

    Args:
        function: A function of this library, or one that passes its `layout` argument on to them.
        mesh: With Explicit or Auto axes. Those that `layout` leaves out repeat the work.
        layout: The mesh axes that split rows and classes.

    Returns:
        A function of the same arguments, less `layout`. Its results and gradients are those of one
        device, with no trace of the padding.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}")
    check_names(Split.of(checked_layout(layout)), mesh)
    placed = PlacedLayout(layout.batch, layout.classes, mesh=mesh)
    # By identity, since the caller's function need not be hashable.
    with_layout = next((new for old, new in WITH_LAYOUT.items() if old is function), function)

    @functools.wraps(function)
    def parallel(*arguments: Any, **options: Any) -> Any:
        if "layout" in options:
            raise TypeError(f"layout was already given to parallelize, as {layout}")
        return with_layout(*arguments, **options, layout=placed)

    return cast(Function, parallel)
