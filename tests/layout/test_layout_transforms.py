"""JAX's transformations around a split call, and the one right way to reduce its gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, assert_close, assert_trees_close, head_inputs, logits_inputs, normal
from jax import P, lax
from jax.sharding import AxisType
from layouts import BOTH, DATA, Place, make_mesh

import jaxloss

HIDDEN, HEAD, LABELS = head_inputs((8,), 12).values()
LABELS[:4] = [IGNORED, IGNORED, IGNORED, 5]  # the shards' weights differ
ARRAYS, SPECS = (HEAD, HIDDEN, LABELS), (P(None, "model"), P("data"), P("data"))


def head_loss(head, hidden, labels, layout=None):
    return jaxloss.linear_cross_entropy(hidden, head, labels, layout=layout)


@pytest.fixture(scope="module")
def on_one_device():
    return jax.device_get(jax.value_and_grad(head_loss)(*ARRAYS))


@pytest.mark.smoke
def test_grad_inside_a_checked_shard_map_needs_no_reduction(on_one_device):
    step = jax.value_and_grad(partial(head_loss, layout=BOTH))
    mapped = jax.shard_map(step, mesh=make_mesh(), in_specs=SPECS, out_specs=(P(), SPECS[0]))
    assert_trees_close(jax.jit(mapped)(*ARRAYS), on_one_device)


def step_with_pmean(*arrays):
    loss, gradient = jax.value_and_grad(head_loss)(*arrays, DATA)
    return loss, lax.pmean(gradient, "data")


@pytest.mark.smoke
@pytest.mark.parametrize("mapper", [jax.pmap, jax.vmap])
def test_grad_inside_pmap_takes_the_usual_pmean(mapper, on_one_device):
    mapped = mapper(step_with_pmean, axis_name="data", in_axes=(None, 0, 0))
    results = jax.device_get(mapped(HEAD, HIDDEN.reshape(4, 2, -1), LABELS.reshape(4, 2)))
    assert_trees_close(results, jax.tree.map(lambda x: np.stack([x] * 4), on_one_device))


def unchecked(function):
    specs = (P(), *SPECS[1:])
    return jax.shard_map(function, mesh=make_mesh(), in_specs=specs, out_specs=P(), check_vma=False)


def test_grad_inside_an_unchecked_shard_map_takes_the_usual_pmean(on_one_device):
    assert_trees_close(jax.jit(unchecked(step_with_pmean))(*ARRAYS), on_one_device)


def test_grad_outside_an_unchecked_shard_map_needs_no_reduction(on_one_device):
    step = jax.value_and_grad(unchecked(partial(head_loss, layout=DATA)))
    assert_trees_close(jax.jit(step)(*ARRAYS), on_one_device)


def test_grad_outside_pmap_needs_no_reduction(on_one_device):
    mapped = jax.pmap(partial(head_loss, layout=DATA), "data", in_axes=(None, 0, 0))
    stacked = HIDDEN.reshape(4, 2, -1), LABELS.reshape(4, 2)
    result = jax.value_and_grad(lambda head: mapped(head, *stacked).mean())(HEAD)
    assert_trees_close(result, on_one_device)


def test_hidden_states_and_head_that_the_caller_gathered(on_one_device):
    def loss(head, hidden, labels):
        head = lax.all_gather(head, "data", tiled=True)
        return head_loss(head, lax.all_gather(hidden, "model", tiled=True), labels, BOTH)

    specs = P("data", "model"), P(("data", "model")), P("data")
    mapped = jax.shard_map(loss, mesh=make_mesh(), in_specs=specs, out_specs=P())
    value, (by_head, by_hidden) = jax.jit(jax.value_and_grad(mapped, (0, 1)))(*ARRAYS)
    assert_trees_close((value, by_head), on_one_device)
    assert_close(by_hidden, jax.grad(head_loss, 1)(*ARRAYS))


@pytest.mark.parametrize(
    ("kind", "layout", "check_vma"),
    [
        (AxisType.Explicit, DATA, True),
        (AxisType.Auto, BOTH, True),
        (AxisType.Auto, DATA, True),
        (AxisType.Auto, BOTH, False),
    ],
)
def test_a_shard_map_over_only_the_data_axis(kind, layout, check_vma, on_one_device):
    def step(*arrays):
        loss, gradient = jax.value_and_grad(head_loss)(*arrays, layout)
        return loss, gradient if check_vma else lax.pmean(gradient, "data")

    specs = (P(), *SPECS[1:])
    with jax.set_mesh(make_mesh(kind)):
        mapped = jax.shard_map(
            step, in_specs=specs, out_specs=P(), axis_names={"data"}, check_vma=check_vma
        )
        assert_trees_close(jax.jit(mapped)(*jax.device_put(ARRAYS, SPECS)), on_one_device)


@pytest.mark.parametrize("layout", [None, BOTH], ids=["unnamed", "named"])
def test_a_mesh_with_both_kinds_of_axis(layout, on_one_device):
    with jax.set_mesh(make_mesh((AxisType.Explicit, AxisType.Auto))):
        step = jax.jit(jax.value_and_grad(partial(head_loss, layout=layout)))
        assert_trees_close(step(*jax.device_put(ARRAYS, SPECS)), on_one_device)


def test_without_a_layout_each_device_has_its_own_loss():
    losses = jax.pmap(head_loss, in_axes=(None, 0, 0))(HEAD, HIDDEN[:, None], LABELS[:, None])
    assert_close(losses, jaxloss.linear_cross_entropy(HIDDEN, HEAD, LABELS, reduction="none"))


@pytest.mark.smoke
@pytest.mark.parametrize("in_context", [False, True])
def test_parallelize_is_differentiable_without_jit(in_context, on_one_device):
    mesh = make_mesh(AxisType.Explicit, data=3, model=2)
    with jax.set_mesh(mesh if in_context else None):
        result = jax.value_and_grad(jaxloss.parallelize(head_loss, mesh, BOTH))(*ARRAYS)
    assert_trees_close(result, on_one_device)


@pytest.mark.parametrize(
    ("how", "name", "moving", "arguments"),
    [
        ("explicit", "cross_entropy", "logits", logits_inputs((6,), 12, ignored=0.3)),
        ("parallelize", "log_softmax", "x", {"x": normal(0, (3, 5))}),
        ("shard_map", "linear_cross_entropy", "hidden", head_inputs((6,), 12, ignored=0.3)),
    ],
)
def test_forward_mode_and_second_derivatives(how, name, moving, arguments):
    @partial(jax.jit, static_argnums=0)
    def derivatives(function, arrays):
        def scalar(x):
            return (function(arrays | {moving: x}) ** 2).sum()

        x = arrays[moving]
        direction = jnp.cos(x)
        _, (slope, forward_over_reverse) = jax.jvp(jax.value_and_grad(scalar), (x,), (direction,))
        return (
            slope,
            forward_over_reverse,
            jax.grad(lambda x: jax.jvp(scalar, (x,), (direction,))[1])(x),
        )

    place, function = Place(how), getattr(jaxloss, name)
    split = derivatives(place.global_function(function, {}), place.put(arguments, {}))
    assert_trees_close(split, derivatives(lambda arrays: function(**arrays), arguments))


def test_the_hessian():
    logits = normal(0, 3)
    loss = jaxloss.parallelize(
        jaxloss.cross_entropy, make_mesh(), jaxloss.MeshLayout(classes="model")
    )
    p = np.asarray(jax.nn.softmax(logits))
    assert_close(jax.jit(jax.hessian(loss))(logits, 1), np.diag(p) - np.outer(p, p))


@pytest.mark.parametrize("sizes", [{"data": 2, "model": 4}, {"data": 4, "model": 1}], ids=str)
def test_vmap_over_rows_that_an_explicit_axis_splits(sizes):
    per_row = jax.jit(jax.vmap(jax.value_and_grad(head_loss), (None, 0, 0)))
    expected = jax.device_get(per_row(*ARRAYS))
    if sizes["model"] == 1:
        sizes, specs = {"data": 4}, (P(), *SPECS[1:])
    else:
        specs = SPECS
    with jax.set_mesh(make_mesh(AxisType.Explicit, **sizes)):
        assert_trees_close(per_row(*jax.device_put(ARRAYS, specs)), expected)


def test_vmap_scan_and_checkpoint_around_a_split_call():
    def total(loss, head):
        def step(total, batch):
            return total + jax.checkpoint(jax.vmap(loss, (None, 0, 0)))(head, *batch).sum(), None

        return lax.scan(step, 0.0, (HIDDEN.reshape(2, 2, 2, -1), LABELS.reshape(2, 2, 2)))[0]

    step = jax.jit(jax.value_and_grad(total, 1), static_argnums=0)
    split = jaxloss.parallelize(head_loss, make_mesh(), BOTH)
    assert_trees_close(step(split, HEAD), step(head_loss, HEAD))


def test_export(on_one_device):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        arrays = jax.device_put(ARRAYS, SPECS)
        exported = jax.export.export(jax.jit(jax.value_and_grad(head_loss)))(*arrays)
        assert exported.nr_devices == 8
        assert_trees_close(exported.call(*arrays), on_one_device)


@pytest.mark.parametrize(
    ("axis", "spec"),
    [(1, P("data", "model")), ((1, 2), P("data", "model")), (None, P("data", None, "model"))],
    ids=str,
)
def test_class_axes_that_are_not_last_keep_their_split(axis, spec):
    x = normal(0, (2, 4, 8))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        split = jax.device_put(x, spec)
        result = jaxloss.softmax(split, axis)
    assert jax.typeof(result) == jax.typeof(split)
    assert_close(result, jax.nn.softmax(x, axis))


def test_a_head_marked_as_reduced_gets_an_unreduced_gradient(on_one_device):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        arrays = jax.device_put(ARRAYS, (P(None, "model", reduced={"data"}), *SPECS[1:]))
        gradient = jax.jit(jax.grad(head_loss))(*arrays)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"data"}
        assert_close(jax.reshard(gradient, P()), on_one_device[1])
