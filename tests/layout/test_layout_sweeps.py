"""Row functions, several labels, top-k and `dtype` on a mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_trees_close, head_inputs, teacher_inputs, without
from jax import P
from jax.sharding import AxisType
from layouts import BOTH, PLACES, Place, make_mesh
from row_losses import policy_inputs, policy_loss, unfused

import jaxloss


def jobs(layout=None, **arrays):
    """A row loss and its aux, with a top-k beside them."""
    loss, aux = policy_loss(jaxloss.linear_row_loss, arrays, has_aux=True, layout=layout)
    log_probs, ids = jaxloss.linear_top_k(arrays["hidden"], arrays["head"], 6, layout=layout)
    return loss, aux + (log_probs * ids).mean(-1)


def plain_jobs(arrays):
    loss, aux = policy_loss(unfused, arrays, has_aux=True)
    log_probs, ids = jax.lax.top_k(jax.nn.log_softmax(arrays["hidden"] @ arrays["head"]), 6)
    return loss, aux + (log_probs * ids).mean(-1)


def step(function, trains_aux):
    def loss(trained, fixed):
        value, per_row = function(trained | fixed)
        return value + per_row.mean() if trains_aux else value, per_row

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


@pytest.mark.parametrize(
    ("how", "trains_aux"), [*((how, False) for how in PLACES), ("explicit", True)]
)
def test_values_and_gradients(how, trains_aux):
    trained, fixed = policy_inputs(*((15,), 18) if how == "parallelize" else ((16,), 20))
    place = Place(how)
    with jax.set_mesh(place.mesh):
        function = step(place.global_function(jobs, {}), trains_aux)
        found = function(place.put(trained, {}), place.put(fixed, {}))
    assert_trees_close(found, step(plain_jobs, trains_aux)(trained, fixed), scale=10)


def test_second_derivatives():
    def curvature(row_loss, trained, fixed):
        gradient = jax.grad(lambda trained: policy_loss(row_loss, trained | fixed))
        return jax.jvp(gradient, (trained,), (trained,))[1]

    inputs, place = policy_inputs((16,), 20), Place("explicit")
    curvature = jax.jit(curvature, static_argnums=0)
    with jax.set_mesh(place.mesh):
        found = curvature(jaxloss.linear_row_loss, *(place.put(each, {}) for each in inputs))
    assert_trees_close(found, curvature(unfused, *inputs), scale=10)


def test_a_vmap_that_is_split_over_an_explicit_axis():
    def per_example(row_loss, trained, fixed):
        rows = {n: x for n, x in (trained | fixed).items() if n not in ("head", "bonus")}
        return jax.vmap(lambda own: policy_loss(row_loss, trained | own))(rows).sum()

    inputs, place = policy_inputs((4, 5), 20), Place("explicit")
    gradient = jax.jit(jax.grad(per_example, 1), static_argnums=0)
    with jax.set_mesh(place.mesh):
        found = gradient(jaxloss.linear_row_loss, *(place.put(each, {}) for each in inputs))
    assert_trees_close(found, gradient(unfused, *inputs), scale=10)


def test_a_closed_over_value_that_differs_between_the_callers_shards():
    hidden, head, labels = head_inputs((8,), 12).values()

    def local(scale, shift, hidden, labels):
        def function(scores, _):
            return (scale[0] * scores.log_prob + shift) ** 2

        return jaxloss.linear_row_loss(function, hidden, head, labels, reduction="none")

    def plain(scale, shift, hidden, labels):
        return (jnp.repeat(scale, 4) * jaxloss.linear_log_probs(hidden, head, labels) + shift) ** 2

    specs = {"in_specs": (P("data"), P(), P("data"), P("data")), "out_specs": P("data")}
    found, expected = (
        jax.jit(jax.grad(lambda *x, f=f: f(*x, labels).sum(), (0, 1, 2)))(
            np.float32([1, 2]), 0.5, hidden
        )
        for f in (jax.shard_map(local, mesh=make_mesh(), **specs), plain)
    )
    assert_trees_close(found, expected)


def test_a_function_of_this_library_and_a_closure_on_a_mixed_mesh():
    def loss(scale, hidden, head, labels):
        def function(scores, _):
            among = jaxloss.cross_entropy(jaxloss.clip_gradient(scores.log_prob, 0.01), 0)
            return jnp.where(scale > 0, jax.nn.softplus(scale * among), scale)

        return jaxloss.linear_row_loss(function, hidden, head, labels)

    inputs = np.float32(2), *head_inputs((8,), 12).values()
    inputs = *inputs[:3], np.c_[inputs[3], inputs[3][::-1]]
    gradient = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    with jax.set_mesh(make_mesh((AxisType.Explicit, AxisType.Auto))):
        found = gradient(*jax.device_put(inputs, (P(), P("data"), P(None, "model"), P("data"))))
    assert_trees_close(found, gradient(*inputs))


def test_a_split_teacher_beside_a_student_that_the_mesh_does_not_divide():
    inputs = head_inputs((8,), 18) | teacher_inputs((8,), 20)
    Place("explicit", specs=(("head", P()),)).check(
        "linear_distillation_loss", num_classes=18, **inputs
    )


@pytest.mark.parametrize("how", ["explicit", "auto", "auto_unnamed"])
def test_a_teacher_of_another_width_over_split_classes(how):
    inputs = without(head_inputs((8,), 20) | teacher_inputs((8,), 28), "labels")
    place = Place(how)
    with jax.set_mesh(place.mesh):
        place.check("linear_distillation_loss", num_classes=19, **inputs)


def test_what_cannot_run_inside_the_calls_shard_map_is_refused():
    place = Place("explicit")
    inputs = place.put(head_inputs((8,), 12), {})
    with pytest.raises(ValueError, match="closes over a split array"):
        jaxloss.linear_row_loss(lambda s, _: s.log_prob * inputs["head"].sum(), *inputs.values())
    whole = jax.device_put(np.ones(3, np.float32), jax.NamedSharding(place.mesh, P()))
    with pytest.raises(ValueError, match="opens a shard_map"):
        jaxloss.linear_row_loss(
            lambda s, _: jaxloss.softmax(s.entropy * whole)[0], *inputs.values()
        )


@pytest.mark.parametrize("how", ["explicit", "auto", "auto_unnamed"])
def test_master_weights_get_a_gradient_that_is_not_rounded(how):
    inputs = head_inputs((64,), 20)
    place = Place(how, BOTH, specs=(("head", P("data", "model")),))
    with jax.set_mesh(place.mesh):
        _, found = place.run("linear_cross_entropy", cotangent=1.0, dtype="bfloat16", **inputs)
    loss = partial(jaxloss.linear_cross_entropy, dtype="bfloat16")
    assert_close(found["head"], jax.grad(loss, 1)(*inputs.values()))
    assert (found["head"] != found["head"].astype(jnp.bfloat16)).mean() > 0.9
