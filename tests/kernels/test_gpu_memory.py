"""The temporary memory of the public functions, compiled for an H100."""

import functools

import jax
import pytest
from cuda_compile import compile_for_gpu, in_subprocess, needs_compiler, spilled_bytes

import jaxloss
from jaxloss.selfcheck.peers import jax_peers

pytestmark = [pytest.mark.cuda_compiler, needs_compiler]

ROWS, CLASSES = 16384, 50257
LOGITS = jax.ShapeDtypeStruct((ROWS, CLASSES), "bfloat16")
LABELS = jax.ShapeDtypeStruct((ROWS,), "int32")
MASK = jax.ShapeDtypeStruct(LOGITS.shape, bool)
LOGITS_BYTES = 2 * ROWS * CLASSES


def kernel(name, **options):
    return functools.partial(getattr(jaxloss, name), implementation="pallas", **options)


def with_pullback(function):
    def run(x, cotangent):
        value, pull = jax.vjp(function, x)
        return value, pull(cotangent)

    return run


def with_every_option(logits, labels, where):
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0, "temperature": 0.7}
    return kernel("cross_entropy", num_classes=50000, **options)(logits, labels, where=where)


def loss_from_softmax(logits):
    """A control: its probabilities are a logits-sized temporary."""
    return kernel("softmax")(logits)[:, 0].sum()


def row_losses(logits, labels):
    return kernel("cross_entropy", reduction="none")(logits, labels).sum()


ROW_PROGRAMS = {
    "softmax": (kernel("softmax"), LOGITS),
    "log_softmax": (kernel("log_softmax"), LOGITS),
    "softmax backward": (with_pullback(kernel("softmax")), LOGITS, LOGITS),
    "log_softmax backward": (with_pullback(kernel("log_softmax")), LOGITS, LOGITS),
    "mean loss": (jax.value_and_grad(kernel("cross_entropy")), LOGITS, LABELS),
    "row losses": (jax.value_and_grad(row_losses), LOGITS, LABELS),
    "dense targets": (jax.value_and_grad(kernel("cross_entropy")), LOGITS, LOGITS),
    "every option": (jax.value_and_grad(with_every_option), LOGITS, LABELS, MASK),
    "statistics": (kernel("cross_entropy", return_stats=True), LOGITS, LABELS),
    "distillation": (jax.value_and_grad(kernel("distillation_loss", beta=0.5)), LOGITS, LOGITS),
    "control": (loss_from_softmax, LOGITS),
}
DONATED = ["softmax", "log_softmax", "mean loss", "row losses"]


def compile_row_programs():
    def memory(name, **options):
        analysis = compile_for_gpu(*ROW_PROGRAMS[name], **options).memory_analysis()
        return {"temporary": analysis.temp_size_in_bytes, "reused": analysis.alias_size_in_bytes}

    kept = {name: memory(name) for name in ROW_PROGRAMS}
    return kept | {f"donated {name}": memory(name, donate_argnums=0) for name in DONATED}


def test_row_functions_need_nothing_logits_sized_and_do_not_spill():
    memory, log = in_subprocess(compile_row_programs)
    assert memory.pop("control")["temporary"] >= LOGITS_BYTES
    assert {
        name for name, used in memory.items() if used["temporary"] > LOGITS_BYTES / 100
    } == set()
    assert [memory[f"donated {name}"]["reused"] for name in DONATED] == [LOGITS_BYTES] * 4
    assert set(spilled_bytes(log)) == {0}


def compile_heads():
    arguments = [
        jax.ShapeDtypeStruct((32768, 4096), "bfloat16"),
        jax.ShapeDtypeStruct((4096, 128256), "bfloat16"),
        jax.ShapeDtypeStruct((32768,), "int32"),
    ]
    losses = jax_peers("linear_cross_entropy") | {
        name: functools.partial(jaxloss.linear_cross_entropy, implementation=name)
        for name in ("pallas", "xla")
    }
    programs = {
        name: compile_for_gpu(jax.value_and_grad(loss, (0, 1)), *arguments)
        for name, loss in losses.items()
    }
    return {
        name: program.memory_analysis().temp_size_in_bytes for name, program in programs.items()
    }


def test_the_head_needs_a_quarter_of_the_memory_of_optax():
    temporary, log = in_subprocess(compile_heads)
    least_of_optax = min(temporary["optax"], temporary["optax on rounded logits"])
    assert max(temporary["pallas"], temporary["xla"]) <= least_of_optax / 4
    assert set(spilled_bytes(log)) == {0}
