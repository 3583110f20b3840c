"""The fused head where no `layout` says how it is split, or the types allow several ways."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collectives import collectives_in
from helpers import assert_gradients_close, assert_trees_close, expect, head_inputs, normal
from jax import P
from jax.sharding import AxisType, NamedSharding
from layouts import DATA, Place, make_mesh
from programs import shaped

import jaxloss

INPUTS = head_inputs((8, 512), 4 * 1100, ignored=0.1, features=24)
step = jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1))


def sent(compiled):
    return sorted((each.kind, each.shapes, each.in_loop) for each in collectives_in(compiled))


def assert_right(result, inputs=INPUTS):
    loss, pull = expect("linear_cross_entropy", **inputs)
    assert_trees_close(result[0], loss)
    assert_gradients_close(dict(zip(("hidden", "head"), result[1], strict=True)), pull(1.0), inputs)


def assert_only_merges_are_in_loops(compiled):
    looped = [each for each in collectives_in(compiled) if each.in_loop]
    assert [(each.kind, each.shapes[0][:2]) for each in looped] == [("all-reduce", (4, 3))]


def on(mesh, *specs):
    return tuple(NamedSharding(mesh, spec) for spec in specs)


@pytest.mark.smoke
@pytest.mark.parametrize("strategy", ["speed", "memory"])
@pytest.mark.parametrize("head", [P(None, "model"), P("data", "model")], ids=["split", "FSDP"])
def test_auto_axes_cost_what_they_do_with_a_layout(head, strategy):
    named, unnamed = (
        Place(how, specs=(("head", head),)).compile(
            "linear_cross_entropy", **INPUTS, strategy=strategy
        )
        for how in ("auto", "auto_unnamed")
    )
    assert_only_merges_are_in_loops(unnamed)
    assert (
        sum(x.bytes for x in collectives_in(unnamed))
        <= sum(x.bytes for x in collectives_in(named)) + 8
    )
    memory = [each.memory_analysis().temp_size_in_bytes for each in (named, unnamed)]
    assert memory[1] <= 1.1 * memory[0]


def test_in_shardings_alone():
    shardings = on(make_mesh(), P("data"), P(None, "model"), P("data"))
    compiled = jax.jit(step, in_shardings=shardings).lower(*INPUTS.values()).compile()
    assert_only_merges_are_in_loops(compiled)
    assert_right(compiled(*INPUTS.values()))


def test_constraints_alone_on_a_tied_embedding():
    by_rows, by_classes = on(make_mesh(), P("data"), P("model"))

    def tied(hidden, head, labels):
        hidden, table = jax.lax.with_sharding_constraint((hidden, head.T), (by_rows, by_classes))
        return jaxloss.linear_cross_entropy(hidden, table, labels, transpose_head=True)

    compiled = jax.jit(jax.value_and_grad(tied, (0, 1))).lower(*INPUTS.values()).compile()
    assert_only_merges_are_in_loops(compiled)
    assert_right(compiled(*INPUTS.values()))


def test_microbatches_whose_shape_no_argument_has():
    def accumulated(hidden, head, labels):
        def of_part(part):
            return jaxloss.linear_cross_entropy(part[0], head, part[1], denominator=count)

        count = (labels >= 0).sum()
        return jax.lax.map(of_part, (hidden.swapaxes(0, 1), labels.T)).sum()

    inputs = head_inputs((2048, 2), 4400, ignored=0.1, features=24)
    placed = jax.device_put(
        tuple(inputs.values()), on(make_mesh(), P("data"), P(None, "model"), P("data"))
    )
    compiled = jax.jit(jax.value_and_grad(accumulated, (0, 1))).lower(*placed).compile()
    assert {kind for kind, *_ in sent(compiled)} == {"all-reduce"}
    assert_right(compiled(*placed), inputs)


@pytest.mark.parametrize(
    "decoy", [P("model", "data"), P(("model", "data")), P(None, ("data", "model"))], ids=str
)
def test_arrays_that_look_like_the_calls_change_no_result(decoy):
    inputs = head_inputs((8, 16), 40, ignored=0.2)
    hidden, head, labels = inputs.values()
    shardings = on(make_mesh(), P("data"), P(None, "model"), P("data"), decoy, decoy)
    function = jax.jit(lambda *x: (step(*x[:3]), x[3].sum() + x[4].sum()), in_shardings=shardings)
    assert_right(function(hidden, head, labels, head, labels)[0], inputs)


def test_classes_that_the_mesh_does_not_divide():
    inputs = head_inputs((8, 16), 41)
    by_rows, by_classes = on(make_mesh(), P("data"), P(None, "model"))

    def constrained(hidden, head, labels):
        return step(hidden, jax.lax.with_sharding_constraint(head, by_classes), labels)

    assert_right(
        jax.jit(constrained, in_shardings=(by_rows, None, by_rows))(*inputs.values()), inputs
    )


def test_an_export_keeps_the_split():
    placed = jax.device_put(
        tuple(INPUTS.values()), on(make_mesh(), P("data"), P(None, "model"), P("data"))
    )
    exported = jax.export.export(jax.jit(step))(*placed)
    assert "manual_computation" in exported.mlir_module()
    assert_right(jax.jit(exported.call)(*placed))


def compiled_on(function, specs, rows, features, dtype=np.float32):
    shapes = shaped((*rows, features), dtype), shaped((features, 16_384), dtype), shaped(rows, "i")
    return jax.jit(function, in_shardings=on(make_mesh(data=8), *specs)).lower(*shapes).compile()


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (step, (P(), P(), P())),
        (
            jax.vmap(jax.grad(jaxloss.linear_cross_entropy), (0, None, 0)),
            (P("data"), P(), P("data")),
        ),
    ],
    ids=["nothing split", "vmap around grad"],
)
def test_a_whole_head_on_several_devices_is_still_tiled(function, specs):
    memory = compiled_on(function, specs, (8, 4096), 128).memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 4096 * 16_384 / 2


class TestABatchThatHoldsItsLogitsGradient:
    def test_each_device_takes_only_its_own_rows(self):
        compiled = compiled_on(step, (P("data"), P(), P("data")), (8, 64), 512, jnp.bfloat16)
        assert compiled.cost_analysis()["flops"] < 1.1 * 6 * 64 * 512 * 16_384

    def test_no_row_leaves_its_device(self):
        compiled = compiled_on(step, (P("data"), P(), P("data")), (8, 64), 512, jnp.bfloat16)
        scopes = re.findall(r'\[512,512\]\S* all-.*op_name="(.*?)"', compiled.as_text())
        assert all("/rarely/" in scope for scope in scopes)

    @pytest.mark.parametrize("split", ["forward", "backward"])
    def test_its_two_passes_may_be_in_programs_on_different_devices(self, split):
        inputs = head_inputs((1040,), 24, jnp.bfloat16, ignored=0.3, features=1024)
        hidden, head, labels = inputs.values()
        everywhere, by_rows = on(make_mesh(data=8), P(), P("data"))

        def forward(hidden, head):
            return jax.vjp(partial(jaxloss.linear_cross_entropy, labels=labels), hidden, head)

        options = {"in_shardings": (by_rows, everywhere)} if split == "forward" else {}
        loss, pull = jax.device_get(jax.jit(forward, **options)(hidden, head))
        options = {"out_shardings": (by_rows, everywhere)} if split == "backward" else {}
        assert_right((loss, jax.jit(lambda pull: pull(1.0), **options)(pull)), inputs)


class TestOneAxisForRowsAndClasses:
    @staticmethod
    def place(how):
        return Place(how, DATA, (("data", 8),), (("head", P(None, "data")), ("bias", P("data"))))

    @pytest.mark.parametrize("how", ["explicit", "auto_unnamed"])
    @pytest.mark.parametrize(("rows", "classes"), [(64, 4000), (4000, 64)])
    def test_the_smaller_is_gathered(self, how, rows, classes):
        inputs = head_inputs((rows,), classes, features=24) | {"bias": normal(4, classes)}
        found = collectives_in(self.place(how).compile("linear_cross_entropy", **inputs))
        assert max(each.largest for each in found) == 64 * 24
        self.place(how).check("linear_cross_entropy", **inputs)

    def test_no_rows(self):
        self.place("explicit").check("linear_cross_entropy", **head_inputs((0,), 40))

    def test_rows_come_back_split_as_they_were(self):
        inputs = head_inputs((16,), 400, ignored=0.2)
        value, gradients = self.place("explicit").check("linear_log_probs", **inputs)
        specs = [x.sharding.spec for x in (value, gradients["hidden"], gradients["head"])]
        assert specs == [P("data"), P("data", None), P(None, "data")]


@pytest.mark.parametrize("classes", [None, "model"])
def test_a_reduced_head_is_summed_once_after_the_microbatches(classes):
    inputs = head_inputs((3, 16), 40)
    gradient_of = jax.grad(partial(jaxloss.linear_cross_entropy, denominator=48), 1)

    def accumulated(hidden, head, labels):
        marked = jax.reshard(head, P(None, classes, reduced={"data"}))
        zeros = jnp.zeros(head.shape, out_sharding=P(None, classes, unreduced={"data"}))

        def add(total, part):
            return total + gradient_of(part[0], marked, part[1]), None

        return jax.reshard(jax.lax.scan(add, zeros, (hidden, labels))[0], P(None, classes))

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        placed = jax.device_put(
            tuple(inputs.values()), (P(None, "data"), P(None, classes), P(None, "data"))
        )
        compiled = jax.jit(accumulated).lower(*placed).compile()
        gradient = compiled(*placed)
    of_head = [x for x in collectives_in(compiled) if any(len(shape) == 2 for shape in x.shapes)]
    assert [each.in_loop for each in of_head] == [False]
    assert_gradients_close(
        {"head": gradient}, expect("linear_cross_entropy", **inputs)[1](1.0), inputs
    )


@pytest.mark.parametrize("sizes", [{"data": 2, "model": 4}, {"data": 8, "model": 1}], ids=str)
def test_a_head_may_be_reduced_over_an_axis_that_splits_nothing(sizes):
    inputs = head_inputs((16,), 40)

    def loss(hidden, head, labels):
        marked = jax.reshard(head, P(reduced={"data", "model"}))
        return jaxloss.linear_cross_entropy(hidden, marked, labels)

    with jax.set_mesh(make_mesh(AxisType.Explicit, **sizes)):
        placed = jax.device_put(tuple(inputs.values()), (P("data"), P(), P("data")))
        assert_right(jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed), inputs)


def test_metrics_under_a_vmap_whose_batch_and_head_share_an_explicit_axis():
    hidden, head, labels = head_inputs((8, 5), 40).values()

    def scored(hidden, head, labels):
        def of_element(hidden, labels):
            _, stats = jaxloss.linear_cross_entropy(hidden, head, labels, return_stats=True)
            return jaxloss.Metrics.from_stats(stats)

        return jax.vmap(of_element)(hidden, labels)

    with jax.set_mesh(make_mesh(AxisType.Explicit, data=8)):
        found = jax.jit(scored)(*jax.device_put((hidden, head, labels), P("data"))).compute()
    losses, _ = expect(
        "linear_cross_entropy", hidden=hidden, head=head, labels=labels, reduction="none"
    )
    np.testing.assert_allclose(found["loss"], losses.mean(1), rtol=1e-5)
