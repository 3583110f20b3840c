"""The CPU back end picks its loops by a row's width and by the chip. All give the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    check,
    dense_targets,
    expect,
    head_inputs,
    logits_inputs,
    normal,
    uniform,
)
from layouts import make_mesh
from programs import shaped, temporary_bytes

import jaxloss

# One loop or several; slices with no and many columns left over; slices summed in a second pass.
each_width = pytest.mark.parametrize("classes", [2, 16, 29, 64, 95, 1003])
ROWS = 2200


@each_width
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_smoothing_beside_padding_and_dropped_rows(classes, dtype):
    inputs = logits_inputs((ROWS,), classes, dtype, ignored=0.2)
    inputs["labels"] = np.minimum(inputs["labels"], classes - 2)
    inputs["logits"][inputs["labels"] == IGNORED] = np.nan
    inputs["logits"][:, -1] = np.nan
    check("cross_entropy", label_smoothing=0.1, num_classes=classes - 1, reduction="none", **inputs)


@each_width
def test_dense_targets_with_tied_and_absent_classes(classes):
    logits, targets = logits_inputs((ROWS,), classes)["logits"], dense_targets(1, (ROWS, classes))
    logits[::3, [0, -1]] = 20
    logits[1::3, -1], targets[1::3, -1] = -np.inf, 0
    temperature = uniform(2, (ROWS,))
    check("cross_entropy", logits=logits, labels=targets, temperature=temperature, reduction="none")


@pytest.mark.parametrize("classes", [8, 190])
def test_the_same_loops_on_each_shard(classes):
    logits, targets = logits_inputs((ROWS,), classes)["logits"], dense_targets(1, (ROWS, classes))
    layout = jaxloss.MeshLayout("data", "model")
    split = jaxloss.parallelize(jaxloss.cross_entropy, make_mesh(data=2, model=2), layout)
    expected, pull = expect("cross_entropy", logits=logits, labels=targets)
    loss, gradient = jax.jit(jax.value_and_grad(split))(logits, targets)
    assert_close(loss, expected)
    assert_close(gradient, pull(1.0)["logits"])


@each_width
def test_a_tiny_log_probability_in_any_column(classes):
    logits, rows = logits_inputs((ROWS,), classes)["logits"].clip(-3, 3), np.arange(ROWS)
    logits[rows, rows % classes] = 30
    others = np.where(logits == 30, 0, np.exp(np.float64(logits) - 30)).sum(-1)
    found = jaxloss.log_softmax(logits)[rows, rows % classes]
    np.testing.assert_allclose(found, -others, rtol=1e-5)


@pytest.mark.parametrize("classes", [9, 95, 40_000])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_softmax_beside_rows_with_no_class(classes, dtype):
    x = normal(0, (200_000 // classes, classes), dtype, scale=3.0)
    x[0], x[1], x[2, 1:], x[3, 0] = -np.inf, jnp.finfo(dtype).min, -np.inf, -np.inf
    value, gradients = check("softmax", x=x)
    assert not value[0].any()
    assert not gradients["x"][0].any()


@pytest.mark.parametrize("exported", [False, True])
def test_few_classes_that_the_compiler_has_split(exported):
    inputs = logits_inputs((ROWS,), 8)
    mesh = jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    logits = jax.device_put(inputs["logits"], jax.NamedSharding(mesh, jax.P(None, "model")))
    step = jax.jit(jax.value_and_grad(jaxloss.cross_entropy))
    if exported:  # for one device, so nothing tells of the split
        step = jax.jit(jax.export.export(step)(*inputs.values()).call)
    loss, gradient = step(logits, inputs["labels"])
    expected, pull = expect("cross_entropy", **inputs)
    assert_close(loss, expected)
    assert_close(gradient, pull(1.0)["logits"])


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_log_probs"])
@pytest.mark.parametrize("rows", [3000, 2**16 + 1])  # the larger takes a branch to clean its states
def test_one_chunk_keeps_out_what_dropped_rows_hold(name, rows):
    inputs = head_inputs((rows,), 60, ignored=0.2, features=64)
    check(name, **inputs)
    inputs["hidden"][inputs["labels"] == IGNORED] = np.nan
    check(name, **inputs)


def test_the_log_probs_of_a_small_batch_take_three_matmuls():
    def total(*arguments):
        return jaxloss.linear_log_probs(*arguments).sum()

    arguments = shaped((300, 64)), shaped((64, 5000)), shaped((300,), np.int32)
    program = jax.jit(jax.value_and_grad(total, (0, 1))).lower(*arguments).compile()
    assert program.as_text().count(" dot(") == 3


@pytest.mark.parametrize("emulates", [False, True])
def test_a_bfloat16_head_is_multiplied_in_the_type_that_the_chip_prefers(emulates, monkeypatch):
    monkeypatch.setattr("jaxloss_kernels.cpu.host.emulates_bfloat16", lambda: emulates)
    jax.clear_caches()
    inputs = head_inputs((70,), 300, jnp.bfloat16, ignored=0.2)
    check("linear_cross_entropy", **inputs)
    # Widening must not undo the rounding that came before it.
    check("linear_cross_entropy", dtype=jnp.bfloat16, **head_inputs((70,), 300))
    lines = jax.jit(jaxloss.linear_cross_entropy).lower(**inputs).as_text().splitlines()
    assert {"xbf16>" in line for line in lines if "dot_general" in line} == {not emulates}
    jax.clear_caches()


def test_a_head_with_few_classes_is_not_moved_into_chunks():
    arguments = shaped((100_000, 256), np.float32), shaped((256, 4), np.float32)
    arguments += (shaped((100_000,), np.int32),)
    assert "while" not in jax.jit(jaxloss.linear_cross_entropy).lower(*arguments).as_text()
    assert temporary_bytes(jaxloss.linear_cross_entropy, *arguments) < 100_000 * 256


@pytest.mark.parametrize("classes", [40, 1003])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_an_absent_class_may_have_any_cotangent(name, classes):
    x, cotangent = normal(0, (ROWS, classes)), normal(1, (ROWS, classes))
    x[::2, [3, -1]], cotangent[::2, [3, -1]] = -np.inf, 0
    expected = expect(name, x=x)[1](cotangent)["x"]
    cotangent[::2, [3, -1]] = np.nan, np.inf
    assert_close(jax.vjp(getattr(jaxloss, name), x)[1](cotangent)[0], expected)


def test_an_absent_class_may_have_the_largest_cotangent_beside_large_ones():
    x, cotangent = normal(0, (ROWS, 40)), uniform(1, (ROWS, 40)) * np.float32(-1e37)
    x[:, 3], cotangent[:, 3] = -np.inf, np.finfo(np.float32).max
    found = jax.vjp(jaxloss.softmax, x)[1](cotangent)[0]
    assert_close(found * 1e-37, expect("softmax", x=x)[1](np.float64(cotangent) * 1e-37)["x"])
    assert not found[:, 3].any()


def test_a_head_of_one_chunk_on_each_shard():
    inputs, layout = head_inputs((2, 2048), 16, ignored=0.2), jaxloss.MeshLayout("data", "model")
    split = jaxloss.parallelize(jaxloss.linear_cross_entropy, make_mesh(data=2, model=2), layout)
    expected, pull = expect("linear_cross_entropy", **inputs)
    loss, gradient = jax.jit(jax.value_and_grad(split, 1))(*inputs.values())
    assert_close(loss, expected)
    assert_close(gradient, pull(1.0)["head"])


@pytest.mark.parametrize("avx512", [False, True])
def test_short_bfloat16_rows_are_written_alike_on_each_chip(avx512, monkeypatch):
    monkeypatch.setattr("jaxloss_kernels.cpu.host.has_avx512", lambda: avx512)
    rows = ROWS + 2 + 2 * avx512  # a shape of its own, so that it is traced anew
    inputs = logits_inputs((rows,), 10, jnp.bfloat16, ignored=0.2)
    check("cross_entropy", **inputs)
    check("softmax", x=inputs["logits"])


@pytest.mark.parametrize(("rows", "classes"), [((26_215,), 5), ((3, 7001, 1), 200)])
def test_blocks_of_rows_that_overlap(rows, classes):
    inputs = logits_inputs(rows, classes, ignored=0.2)
    inputs["labels"] = np.minimum(inputs["labels"], classes - 2)
    present = np.array(np.arange(classes) < classes - 1, ndmin=len(rows) + 1)
    options = {"where": present, "temperature": uniform(2, rows)}
    check("cross_entropy", label_smoothing=0.1, reduction="none", **inputs, **options)


def test_large_dense_targets_store_the_partial_sums_of_one_block():
    logits = shaped((4000, 4000), np.float32)
    step = jax.value_and_grad(jaxloss.cross_entropy)
    assert temporary_bytes(step, logits, logits) < logits.size / 2
