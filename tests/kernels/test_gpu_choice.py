"""Where `"auto"` takes the GPU kernel, and where a kernel works in place. Lowered only."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from layouts import DATA, make_mesh
from programs import shaped

import jaxloss

ROWS, CLASSES = 4096, 2**18
LOGITS, LABELS = shaped((ROWS, CLASSES), jnp.bfloat16), shaped((ROWS,), jnp.int32)
# With as many features as rows, the head has the logits' type.
HIDDEN, HEAD = shaped((ROWS, ROWS), jnp.bfloat16), LOGITS
step = jax.value_and_grad(jaxloss.cross_entropy)


@pytest.fixture(autouse=True, scope="module")
def hopper():
    card = SimpleNamespace(compute_capability="9.0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda *_, **__: [card])
        jax.clear_caches()
        yield
    jax.clear_caches()


def lowered(function, *arguments, **options):
    traced = jax.jit(function, **options).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def kernels(*arguments, **options):
    return lowered(*arguments, **options).count("custom_call @mosaic_gpu")


def of_matmul(hidden, head, labels):
    return jaxloss.cross_entropy(hidden @ head, labels)


@pytest.mark.parametrize(
    "call",
    [
        (step, LOGITS, LABELS),
        (jaxloss.softmax, LOGITS),
        (jax.value_and_grad(of_matmul, (0, 1)), HIDDEN, HEAD, LABELS),
        (jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1)), HIDDEN, HEAD, LABELS),
    ],
    ids=["loss", "softmax", "matmul", "fused head"],
)
def test_stored_logits_take_the_kernel(call):
    assert kernels(*call) == 1


@pytest.mark.parametrize(
    "call",
    [
        (lambda x, y: step(x.astype(jnp.float32), y), LOGITS, LABELS),
        (lambda x: jaxloss.softmax(x * 0.5), LOGITS),
        (lambda x, y: step(x, jax.nn.one_hot(y, CLASSES)), LOGITS, LABELS),
        (jaxloss.softmax, shaped((2**16, 2**14), jnp.bfloat16)),
        (jaxloss.distillation_loss, LOGITS, LOGITS),
        (jaxloss.linear_distillation_loss, HIDDEN, HEAD, HIDDEN, HEAD),
    ],
    ids=["cast", "scaled", "dense targets", "narrow", "distillation", "fused distillation"],
)
def test_other_calls_stay_with_xla(call):
    assert kernels(*call) == 0


def test_logits_that_the_compiler_may_split_take_no_kernel():
    mesh = make_mesh(data=8)
    by_rows = jax.NamedSharding(mesh, jax.P("data"))
    assert kernels(step, LOGITS, LABELS, in_shardings=by_rows) == 0
    with jax.set_mesh(mesh):
        assert kernels(partial(step, layout=DATA), LOGITS, LABELS, in_shardings=by_rows) == 1


@pytest.mark.parametrize(
    "call", [(step, LOGITS, LABELS), (jaxloss.linear_cross_entropy, HIDDEN, HEAD, LABELS)]
)
def test_a_default_export_is_for_any_card(call):
    exported = jax.export.export(jax.jit(call[0]), platforms=["cuda", "cpu", "tpu"])(*call[1:])
    assert "mosaic" not in exported.mlir_module()


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("implementation", ["auto", "pallas"])
@pytest.mark.parametrize("donated", [(), (0,), (1,)])
def test_only_donated_logits_are_overwritten(donated, implementation):
    def update(logits, weight, labels):
        return step(logits, labels, implementation=implementation), 0.9 * weight

    text = lowered(update, LOGITS, HEAD, LABELS, donate_argnums=donated)
    assert "custom_call @mosaic_gpu" in text
    assert ("stablehlo.output_operand_alias<" in text) == (donated == (0,))


@pytest.mark.parametrize("order", [1, -1])
def test_equal_calls_each_choose_for_their_own_logits(order):
    def both(logits):
        return [jaxloss.softmax(x) for x in (logits, logits * 0.5)[::order]]

    text = lowered(both, LOGITS)
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.exponential" in text
