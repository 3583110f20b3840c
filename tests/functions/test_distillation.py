"""distillation_loss and linear_distillation_loss."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    check,
    class_ids,
    expect,
    head_inputs,
    normal,
    teacher_inputs,
    uniform,
    value_and_gradients,
    without,
)

import jaxloss
from jaxloss.selfcheck import reference

each_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def pair(shape, dtype=np.float32):
    return {"logits": normal(0, shape, dtype, 2.0), "teacher_logits": normal(1, shape, dtype, 2.0)}


def heads(rows, classes, dtype=np.float32):
    return without(head_inputs(rows, classes, dtype), "labels") | teacher_inputs(
        rows, classes, dtype
    )


@each_beta
def test_logits_with_masks_padding_and_dropped_rows(beta, implementation):
    inputs, where = pair((5, 1300)), uniform(2, (5, 1300)) > 0.7
    weights = np.float32([1, 0, 2, 0.5, 0])
    for logits in inputs.values():
        logits[~where], logits[:, 1200:], logits[1], logits[:, 5] = np.nan, np.inf, np.nan, -np.inf
    options = {"where": where, "num_classes": 1200, "weights": weights, "temperature": 2.0}
    wrt = ["logits", "weights"]
    check("distillation_loss", wrt, beta=beta, implementation=implementation, **inputs, **options)


@each_beta
@pytest.mark.parametrize("strategy", ["speed", "memory"])
def test_heads_of_different_sizes_with_every_option(beta, strategy, tiled):
    inputs = heads((2, 700), 2305) | {"bias": normal(3, 2305), "teacher_bias": normal(4, 2305)}
    weights = uniform(5, (2, 700)) * (uniform(6, (2, 700)) > 0.7)
    inputs["hidden"][weights == 0] = inputs["teacher_hidden"][weights == 0] = np.nan
    inputs |= {"teacher_head": inputs["teacher_head"].T, "teacher_transpose_head": True}
    options = {"softcap": np.float32(4), "teacher_softcap": 6.0, "temperature": 2.0}
    options |= {"weights": weights, "num_classes": 2100, "strategy": strategy}
    wrt = ["hidden", "head", "bias", "softcap", "weights"]
    check("linear_distillation_loss", wrt, beta=beta, **inputs, **options)


@each_beta
def test_heads_through_the_kernels(beta, interpreter):
    inputs = heads((9,), 1300, jnp.bfloat16)
    check("linear_distillation_loss", beta=beta, implementation=interpreter, **inputs)


@pytest.mark.smoke
@each_beta
def test_per_row_losses_of_a_frozen_tied_head(beta):
    inputs = heads((2, 3), 1300)
    inputs |= {"head": inputs["head"].T, "transpose_head": True}
    check("linear_distillation_loss", ["hidden"], beta=beta, reduction="none", **inputs)


@each_beta
@pytest.mark.parametrize("name", ["distillation_loss", "linear_distillation_loss"])
def test_the_temperature_has_its_true_gradient(name, beta):
    inputs = pair((6, 11)) if name == "distillation_loss" else heads((6,), 11)
    options = {"temperature": np.float32(1.5), "denominator": np.float32(4)}
    check(name, list(options), beta=beta, **inputs, **options)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_types(dtype, x64):
    loss, _ = check("distillation_loss", beta=0.5, **pair((4, 1300), dtype))
    chex.assert_type(loss, np.float64 if dtype is np.float64 else np.float32)


def test_any_class_axis():
    inputs = pair((3, 4, 5))
    moved = {name: np.moveaxis(logits, -1, 0) for name, logits in inputs.items()}
    loss = jaxloss.distillation_loss(**moved, axis=0, reduction="none")
    assert_close(loss, expect("distillation_loss", reduction="none", **inputs)[0])


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (jaxloss.distillation_loss, pair((6, 11))),
        (jaxloss.linear_distillation_loss, heads((6,), 11)),
    ],
)
def test_the_teacher_gets_no_gradient(function, inputs):
    _, gradients, _ = value_and_gradients(function, list(inputs), inputs | {"beta": 0.5})
    moved = {name for name, gradient in gradients.items() if gradient.any()}
    assert moved == {name for name in inputs if "teacher" not in name}


@pytest.mark.parametrize(
    ("beta", "sparse"),
    [(0.0, "teacher_logits"), (1.0, "logits"), (0.3, "logits"), (0.3, "teacher_logits")],
)
def test_a_class_that_only_one_side_has(beta, sparse):
    inputs = pair((4, 11))
    inputs[sparse][:, ::3] = -np.inf
    loss, _ = check("distillation_loss", beta=beta, **inputs)
    assert np.isfinite(loss)


@pytest.mark.parametrize(("beta", "sparse"), [(0.0, "logits"), (1.0, "teacher_logits")])
def test_mass_on_a_class_that_the_other_side_lacks_costs_infinity(beta, sparse):
    inputs = pair((4, 11))
    inputs[sparse][:, 3] = -np.inf
    assert jaxloss.distillation_loss(**inputs, beta=beta) == np.inf


@each_beta
def test_a_shifted_copy_of_the_teacher_costs_nothing(beta):
    teacher = np.round(normal(0, (4, 1300), scale=8.0)) / 4
    step = jax.value_and_grad(lambda logits: jaxloss.distillation_loss(logits, teacher, beta=beta))
    loss, gradient = jax.jit(step)(teacher + 4096)
    assert_close(loss, 0.0, scale=1.0)
    assert_close(gradient, np.zeros_like(teacher), scale=0.01)


@each_beta
def test_a_small_divergence_between_confident_rows_keeps_its_relative_accuracy(beta):
    inputs = {"logits": np.float32([20, 0, 1]), "teacher_logits": np.float32([22, 0, 0])}
    expected, _ = expect("distillation_loss", beta=beta, **inputs)
    assert_close(jaxloss.distillation_loss(**inputs, beta=beta), expected, scale=0)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_finite_masks_stay_present_at_a_low_temperature(beta):
    student, teacher = np.float32([0, 0, np.finfo(np.float32).min]), np.float32([0, 0, -1e9])
    assert jaxloss.distillation_loss(student, teacher, beta=beta, temperature=0.7) < 1e-12


def test_labels_beside_a_teacher_of_another_width():
    inputs = pair((6, 300)) | {"teacher_logits": normal(1, (6, 384), scale=2.0)}
    inputs |= {"labels": np.int32([0, 7, 289, 3, 7, 5]), "ignore_index": 7, "num_classes": 290}
    for logits in (inputs["logits"], inputs["teacher_logits"]):
        logits[:, 290:] = logits[1] = np.nan
    options = {"temperature": np.float32(2), "label_weight": 0.3, "beta": 0.3}
    check(
        "distillation_loss",
        ["logits", "temperature"],
        **inputs,
        **options,
    )


@pytest.mark.parametrize(
    ("width", "strategy", "num_classes"), [(290, "speed", 290), (384, "memory", np.int32(289))]
)
def test_labels_beside_a_head_of_another_width(width, strategy, num_classes):
    inputs = head_inputs((70,), 305) | teacher_inputs((70,), width)
    inputs |= {"labels": class_ids(1, (70,), 289, ignored=0.3), "teacher_bias": normal(4, width)}
    inputs["teacher_hidden"][inputs["labels"] == IGNORED] = np.nan
    inputs |= {"teacher_head": inputs["teacher_head"].T, "teacher_transpose_head": True}
    options = {"softcap": np.float32(4), "temperature": 2.0, "label_weight": 0.5}
    options |= {"num_classes": num_classes, "strategy": strategy, "chunk_size": 32}
    check("linear_distillation_loss", ["hidden", "head", "softcap"], **inputs, **options)


def test_the_statistics_are_the_students_at_temperature_one():
    inputs = pair((6, 11)) | {"labels": class_ids(1, (6,), 11), "weights": uniform(2, 6)}
    loss, stats = jaxloss.distillation_loss(**inputs, temperature=3.0, return_stats=True)
    assert_close(loss, expect("distillation_loss", temperature=3.0, **inputs)[0])
    for field, expected in reference.row_stats(**without(inputs, "teacher_logits")).items():
        np.testing.assert_allclose(getattr(stats, field), expected, 1e-5, err_msg=field)


def test_a_label_of_weight_zero_may_be_absent():
    inputs = pair((2, 5)) | {"labels": np.int32([3, 3]), "where": np.arange(5)[None] != 3}
    losses, _ = check(
        "distillation_loss", label_weight=np.float32([0, 1]), reduction="none", **inputs
    )
    assert np.isfinite(losses).tolist() == [True, False]


def test_a_small_loss_with_labels_keeps_its_relative_accuracy():
    inputs = {"logits": np.float32([20, 0, 1]), "teacher_logits": np.float32([22, 0, 0])}
    inputs |= {"labels": np.int32(0), "label_weight": 0.5}
    loss, gradients, _ = value_and_gradients(jaxloss.distillation_loss, ["logits"], inputs, 1.0)
    expected, pull = expect("distillation_loss", **inputs)
    assert_close(loss, expected, scale=0)
    assert_close(gradients["logits"][1:], pull(1.0)["logits"][1:], scale=0)


@pytest.mark.parametrize("width", [700, 3000, 4300], ids=["under a tile", "narrower", "wider"])
def test_a_teacher_of_another_width_over_several_tiles(width, tiled):
    inputs = head_inputs((9,), 4200) | teacher_inputs((9,), width)
    inputs |= {"teacher_bias": normal(4, width), "num_classes": min(width, 4200) - 1}
    check("linear_distillation_loss", **without(inputs, "labels"))
