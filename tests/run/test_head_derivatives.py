"""Each way of differentiating the fused head keeps its matmul count and its memory bound."""

from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, assert_gradients_close, check, expect, head_inputs, uniform
from layouts import BOTH, Place, make_mesh
from programs import shaped, temporary_bytes, work, work_meter

import jaxloss
from jaxloss.selfcheck.peers import optax_head_loss

FEATURES, CLASSES = 768, 50_257
ROW_BYTES = 4 * FEATURES
POLICIES = jax.checkpoint_policies


def trained(loss, wrt=(0, 1), has_aux=False):
    return jax.value_and_grad(loss, wrt, has_aux)


def plain(h, w, y, t, **options):
    return jaxloss.linear_cross_entropy(h, w, y, **options)


def learned(option):
    return lambda h, w, y, t, **options: plain(h, w, y, t, **{option: t}, **options)


def policy(h, w, y, t, **options):
    log_probs, entropy = jaxloss.linear_log_probs(h, w, y, return_entropy=True, **options)
    return (log_probs**2).sum(), entropy


def checkpointed(policy_of_saving):
    def loss(h, w, y, t, **options):
        return (jaxloss.linear_log_probs(h, w, y, **options) ** 2).sum()

    return lambda *x, **options: jax.checkpoint(partial(loss, **options), policy=policy_of_saving)(
        *x
    )


def scored(h, w, y, t, **options):
    loss, stats = plain(h, w, y, t, return_stats=True, **options)
    return loss, (stats, jaxloss.Metrics.from_stats(stats, **options))


def scored_in_a_carry(h, w, y, t, **options):
    def step(total, batch):
        loss, (_, metrics) = scored(batch[0], w, batch[1], t, **options)
        return total.merge(metrics), loss

    total, losses = jax.lax.scan(step, jaxloss.Metrics.empty(), in_parts(2, h, y))
    return losses.mean(), total


def regularised(h, w, y, t, **options):
    loss, stats = plain(h, w, y, t, return_stats=True, **options)
    return loss + (stats.logsumexp**2).mean()


def in_parts(count, *arrays):
    return tuple(x.reshape(count, -1, *x.shape[1:]) for x in arrays)


def mapped(h, w, y, t, power=1, **options):
    losses = jax.vmap(lambda h, y: plain(h, w, y, t, **options))(*in_parts(16, h, y))
    return (losses**power).mean()


def hessian_product(loss):
    return lambda h, w, *rest: jax.jvp(
        lambda *x: jax.grad(loss, (0, 1))(*x, *rest), (h, w), (h, w)
    )[1]


def penalised(loss):
    def penalty(*arguments):
        return sum((jnp.float32(x) ** 2).sum() for x in jax.grad(loss, (0, 1))(*arguments))

    return jax.grad(penalty, (0, 1))


def forward_mode(loss):
    return lambda h, w, *rest: jax.jvp(lambda *x: loss(*x, *rest), (h, w), (h, w))


# The loss, how it is differentiated, and its matmuls.
STEPS = {
    "plain": (plain, trained, 3),
    "forward mode": (plain, forward_mode, 3),
    "learned temperature": (learned("temperature"), partial(trained, wrt=(0, 1, 3)), 3),
    "learned cap": (learned("softcap"), partial(trained, wrt=(0, 1, 3)), 3),
    "temperature alone": (learned("temperature"), partial(trained, wrt=3), 1),
    "logged entropy, frozen head": (policy, partial(trained, wrt=0, has_aux=True), 2),
    "checkpoint": (
        checkpointed(POLICIES.save_only_these_names("jaxloss_row_statistics")),
        trained,
        4,
    ),
    "checkpoint saving dots": (checkpointed(POLICIES.dots_saveable), trained, 4),
    "checkpoint saving unbatched dots": (
        checkpointed(POLICIES.dots_with_no_batch_dims_saveable),
        trained,
        4,
    ),
    "scored statistics": (scored, partial(trained, has_aux=True), 3),
    "metrics in a carry": (scored_in_a_carry, partial(trained, has_aux=True), 3),
    "trained statistics": (regularised, trained, 4),
    "vmap": (mapped, trained, 3),
    "hessian product": (plain, hessian_product, None),
    "gradient penalty": (plain, penalised, None),
}


def step_of(name, **options):
    loss, differentiate, _ = STEPS[name]
    return differentiate(partial(loss, **options))


def operands(rows, dtype=jnp.bfloat16):
    return (
        shaped((rows, FEATURES), dtype),
        shaped((FEATURES, CLASSES), dtype),
        shaped((rows,), np.int32),
        shaped(()),
    )


@cache
def memory(name, rows, split=False):
    if not split:
        return temporary_bytes(step_of(name), *operands(rows))
    with jax.set_mesh(make_mesh()):
        return temporary_bytes(step_of(name, layout=BOTH), *operands(rows))


def unfused(h, w, y, t):
    return optax_head_loss(h, w, y)


@pytest.mark.parametrize("rows", [32, 256], ids=["logits held", "head gradient held"])
@pytest.mark.parametrize(
    "name", [name for name in STEPS if STEPS[name][2] and name != "forward mode"]
)
def test_matmuls(name, rows):
    hidden, head, labels = head_inputs((rows,), 2048, jnp.bfloat16, features=32).values()
    done = work("dot_general", step_of(name), hidden, head, labels, np.float32(2))
    assert round(done / (rows * head.size), 1) == STEPS[name][2]


@pytest.mark.parametrize(
    "name",
    [
        "learned temperature",
        "logged entropy, frozen head",
        "scored statistics",
        "checkpoint",
        "vmap",
        "forward mode",
    ],
)
def test_a_layout_adds_no_matmul(name):
    inputs = (*head_inputs((256,), 2048, features=16).values(), np.float32(2))

    def flops(**options):
        return jax.jit(step_of(name, **options)).lower(*inputs).compile().as_text().count(" dot(")

    alone = flops()
    with jax.set_mesh(make_mesh()):
        assert flops(layout=BOTH) == alone == STEPS[name][2]


@pytest.mark.parametrize("strategy", ["speed", "memory"])
def test_learned_options_over_several_chunks_and_class_shards(strategy):
    options = {"temperature": np.float32(0.7), "softcap": np.float32(3)}
    inputs = head_inputs((2200,), 64, ignored=0.1) | options | {"z_loss": 0.01}
    Place("auto").check(
        "linear_cross_entropy", ["hidden", "head", *options], **inputs, strategy=strategy
    )


def test_a_loop_of_gradient_steps_can_be_checkpointed():
    hidden, head, labels = head_inputs().values()

    def loss(hidden):
        def step(state):
            return state[0] + 1, state[1] - jax.grad(plain, 1)(hidden, state[1], labels, None)

        adapted = jax.lax.while_loop(lambda state: state[0] < 2, step, (0, head))[1]
        return plain(hidden, jax.lax.stop_gradient(adapted), labels, None)

    expected = jax.grad(loss)(hidden)
    chex.assert_trees_all_close(jax.grad(jax.checkpoint(loss))(hidden), expected, atol=1e-6)


@pytest.mark.parametrize("transform", [trained, lambda f: jax.vmap(f, (0, None, 0))])
def test_a_default_precision_around_the_call_reaches_every_matmul(transform):
    @jax.jit
    def loss(hidden, head, labels):
        with jax.default_matmul_precision("highest"):
            return plain(hidden, head, labels, None)

    text = jax.jit(transform(loss)).lower(*head_inputs((2, 3)).values()).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert matmuls and all("HIGHEST" in line for line in matmuls)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", ["learned temperature", "learned cap"])
def test_memory_is_near_that_of_a_plain_gradient(name, split):
    assert memory(name, 16_384, split) <= 1.2 * memory("plain", 16_384, split)


@pytest.mark.parametrize("differentiate", [hessian_product, penalised])
def test_second_derivatives_take_a_third_of_the_unfused_memory(differentiate):
    ours, theirs = (temporary_bytes(differentiate(f), *operands(6000)) for f in (plain, unfused))
    assert ours <= theirs / 3


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    "name", ["learned temperature", "checkpoint", "vmap", "hessian product", "gradient penalty"]
)
def test_ten_times_the_rows_add_only_arrays_of_rows(name, split):
    few, many = 16_384, 163_840
    # A row of logits is as large as 65 hidden states.
    assert memory(name, many, split) - memory(name, few, split) <= 6 * ROW_BYTES * (many - few)


@pytest.mark.parametrize("rows", [16, 250, 816, 817])
def test_a_gradient_around_a_scan_holds_less_than_the_unfused_one(rows):
    def looped(loss, h, w, y, t):
        return jax.lax.map(lambda x: loss(x[0], w, x[1], t), in_parts(16, h, y)).mean()

    steps = (trained(partial(looped, loss)) for loss in (plain, unfused))
    ours, theirs = (temporary_bytes(step, *operands(16 * rows)) for step in steps)
    assert ours <= theirs


class TestHeldLogitsGradient:
    @pytest.mark.parametrize(("rows", "transposed"), [(1100, False), (1097, True)])
    def test_gradients(self, rows, transposed, each_tiling):
        inputs = head_inputs((rows,), 2305, jnp.bfloat16, ignored=0.05, features=1040)
        inputs["head"] = inputs["head"].T if transposed else inputs["head"]
        inputs["hidden"][inputs["labels"] == IGNORED] = np.nan
        check("linear_cross_entropy", **inputs, weights=uniform(0, rows), transpose_head=transposed)

    @pytest.mark.parametrize("rows", [600, 761])
    def test_it_takes_no_more_memory_than_the_heads_gradient(self, rows):
        assert memory("plain", rows) <= memory("plain", 817)

    def test_ignored_rows_are_skipped(self):
        hidden, head, labels = head_inputs((1531,), 64, jnp.bfloat16, features=1536).values()
        few = np.where(uniform(0, len(labels), 0, 1) < 0.2, labels, IGNORED)
        measure = work_meter("dot_general", trained(plain), hidden, head, labels, 1.0)
        assert measure(hidden, head, few, 1.0) <= 0.35 * measure(hidden, head, labels, 1.0)


class TestVmap:
    INPUTS = head_inputs((2, 3, 400), 300, ignored=0.3)

    @pytest.mark.parametrize("split", [False, True])
    def test_memory_is_near_that_of_one_call(self, split):
        assert memory("vmap", 16_384, split) <= 1.3 * memory("plain", 16_384, split)

    @pytest.mark.parametrize("cotangent", [np.full((2, 3), 0.5), uniform(0, (2, 3)), np.eye(2, 3)])
    @pytest.mark.parametrize("strategy", ["speed", "memory"])
    def test_each_element_has_its_own_mean_and_cotangent(self, strategy, cotangent):
        hidden, head, labels = self.INPUTS.values()
        point = {
            "hidden": np.where(cotangent[..., None, None] == 0, np.nan, hidden),
            "head": head,
            "temperature": np.float32(0.7),
        }

        @jax.jit
        def gradients(point, cotangent):
            def losses(x):
                loss = partial(
                    jaxloss.linear_cross_entropy, temperature=x["temperature"], strategy=strategy
                )
                return jax.vmap(jax.vmap(loss, (0, None, 0)), (0, None, 0))(
                    x["hidden"], x["head"], labels
                )

            return jax.vjp(losses, point)[1](cotangent)[0]

        weights = (cotangent / (labels != IGNORED).sum(-1))[..., None] * np.ones(labels.shape)
        pull = expect(
            "linear_cross_entropy", **point, labels=labels, weights=weights, reduction="sum"
        )[1]
        assert_gradients_close(gradients(point, np.float32(cotangent)), pull(1.0), point)

    def test_ignored_rows_are_skipped(self):
        hidden, head, labels = head_inputs((16_384,), 256).values()
        measure = partial(
            work_meter("dot_general", trained(mapped), hidden, head, labels, 1.0), hidden, head
        )
        half = np.where(uniform(0, len(labels), 0, 1) < 0.5, labels, IGNORED)
        assert measure(half, 1.0) <= 0.57 * measure(labels, 1.0)

    def test_unequal_cotangents_make_only_the_heads_gradient_again(self):
        hidden, head, labels = head_inputs((256,), 2048).values()
        done = work("dot_general", trained(partial(mapped, power=2)), hidden, head, labels, 1.0)
        assert done == 5 * len(labels) * head.size

    def test_statistics_on_an_explicit_mesh_that_splits_the_mapped_axis(self):
        hidden, head, labels = head_inputs((2, 3), 8).values()

        def loss(hidden, head, labels):
            return jax.vmap(lambda h, y: regularised(h, head, y, None, label_smoothing=0.1))(
                hidden, labels
            ).sum()

        expected = jax.grad(loss)(hidden, head, labels)
        with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
            placed = jax.device_put(
                (hidden, head, labels), (jax.P("data"), jax.P(None, "model"), jax.P("data"))
            )
            np.testing.assert_allclose(jax.jit(jax.grad(loss))(*placed), expected, atol=1e-5)

    @pytest.mark.parametrize("sizes", [{"data": 8, "model": 1}, {"data": 2, "model": 4}], ids=str)
    def test_a_mapped_axis_on_an_explicit_mesh_axis_becomes_rows(self, sizes):
        specs = jax.P("data"), jax.P(None, "model"), jax.P("data")
        inputs = head_inputs((16, 300), 40, ignored=0.3)
        hidden, head, labels = inputs.values()

        def whole(h, w, y):
            return plain(h, w, y, None, reduction="sum")

        def parts(h, w, y):
            return jax.vmap(lambda h, y: whole(h, w, y))(h, y).sum()

        with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, **sizes)):
            found = jax.jit(jax.grad(parts, (0, 1)))(*jax.device_put((hidden, head, labels), specs))
            shapes = (16, 2048, FEATURES), (FEATURES, 50_304), (16, 2048)
            large = [
                jax.ShapeDtypeStruct(shape, dtype, sharding=spec)
                for shape, dtype, spec in zip(shapes, "ffi", specs, strict=True)
            ]
            one_call, mapped_call = (temporary_bytes(trained(f), *large) for f in (whole, parts))
        pull = expect("linear_cross_entropy", **inputs, reduction="sum")[1]
        assert_gradients_close(dict(zip(("hidden", "head"), found, strict=True)), pull(1.0), inputs)
        assert mapped_call <= 1.2 * one_call

    def test_on_auto_axes_no_element_gets_a_head_gradient(self):
        with jax.set_mesh(make_mesh()):
            whole, parts = (temporary_bytes(trained(f), *operands(2048)) for f in (plain, mapped))
        assert parts <= 1.2 * whole
