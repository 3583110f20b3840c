"""The reader of compiled programs, where the counts are known, and the command around it."""

import jax
import jax.numpy as jnp
import pytest
from cuda_compile import A100, H100, as_if_on, compile_for_gpu, in_subprocess, needs_compiler
from jax import P, lax

import jaxloss
from benchmarks import cards
from benchmarks.counts import cases, command, report
from benchmarks.counts.case import Target
from benchmarks.counts.measure import Figures, Result
from benchmarks.counts.reader import UnknownTripCountError, count

X = jax.ShapeDtypeStruct((64, 256), "float32")
SIZE, ROW = 4 * 64 * 256, 4 * 256


def on_cpu(function, *arguments, **options):
    return count(jax.jit(function, **options).lower(*arguments).compile().as_text())


def test_a_fusion_reads_and_writes_once():
    assert on_cpu(lambda x: jnp.sin(x) * x, X) == (2 * SIZE, 1, 0)
    assert on_cpu(lambda x: x.astype("bfloat16"), X).moved == 1.5 * SIZE


def test_a_slice_reads_its_part():
    assert on_cpu(lambda x: jnp.sin(x[:16]), X).moved == 2 * 16 * ROW


def test_an_update_is_in_place_only_if_donated():
    def update(x, row):
        return lax.dynamic_update_slice(x, row, (3, 0))

    row = jax.ShapeDtypeStruct((1, 256), "float32")
    assert on_cpu(update, X, row, donate_argnums=0).moved == pytest.approx(2 * ROW, abs=16)
    assert on_cpu(update, X, row).moved == pytest.approx(2 * ROW + 2 * SIZE, abs=16)


def test_nested_loops_multiply():
    def repeat(times, step):
        return lambda x: lax.fori_loop(0, times, lambda _, x: step(x), x)

    moved = on_cpu(repeat(3, repeat(5, jnp.sin)), X, donate_argnums=0).moved
    assert moved == pytest.approx(15 * 2 * SIZE, rel=0.01)


def test_a_loop_of_unknown_length_is_refused():
    with pytest.raises(UnknownTripCountError):
        on_cpu(lambda x: lax.while_loop(lambda x: x[0, 0] > 0.1, jnp.sin, x), X)


@pytest.mark.parametrize(
    ("collective", "sent"),
    [
        (lambda x: lax.psum(x, "i"), SIZE // 8),
        (lambda x: lax.psum_scatter(x, "i", tiled=True), SIZE // 8),
        (lambda x: lax.all_gather(x, "i", tiled=True), SIZE),
    ],
)
def test_a_collective_counts_its_unsplit_buffer(collective, sent):
    mesh = jax.make_mesh((8,), ("i",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(collective, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert on_cpu(mapped, X).sent == sent


# Forms that only a GPU's compiler prints. %x and %y take 400 bytes each, and %i takes 4.
MODULE = """
%reduce_two (a: f32[100], b: f32[100]) -> (f32[], f32[], bf16[100]) {
  %a = f32[100]{0} parameter(0)
  %b = f32[100]{0} parameter(1)
  %zero = f32[] constant(0)
  %both = (f32[], f32[]) reduce(%a, %b, %zero, %zero), dimensions={0}, to_apply=%add
  %first = f32[] get-tuple-element(%both), index=0
  %second = f32[] get-tuple-element(%both), index=1
  %cast = bf16[100]{0} convert(%a)
  ROOT %all = (f32[], f32[], bf16[100]{0}) tuple(%first, %second, %cast)
}
%tenth (a: f32[100]) -> f32[10] {
  %a = f32[100]{0} parameter(0)
  %exp = f32[100]{0} exponential(%a)
  %sum = f32[100]{0} add(%a, %exp)
  ROOT %part = f32[10]{0} slice(%sum), slice={[0:10]}
}
%nested (a: f32[100]) -> f32[] {
  %a = f32[100]{0} parameter(0)
  %part = f32[10]{0} fusion(%a), kind=kCustom, calls=%tenth
  ROOT %dot = f32[] dot(%part, %part), lhs_contracting_dims={0}, rhs_contracting_dims={0}
}
%update_one_of_two (a: f32[100], b: f32[100], i: s32[]) -> (f32[10,10], f32[10]) {
  %i = s32[] parameter(2)
  %b = f32[100]{0} parameter(1)
  %a = f32[100]{0} parameter(0)
  %part = f32[10]{0} dynamic-slice(%b, %i), dynamic_slice_sizes={10}
  %new = f32[100]{0} dynamic-update-slice(%a, %part, %i)
  %view = f32[10,10]{1,0} bitcast(%new)
  ROOT %both = (f32[10,10]{1,0}, f32[10]{0}) tuple(%view, %part)
}
%scatter_one (a: f32[100], i: s32[]) -> f32[100] {
  %a = f32[100]{0} parameter(0)
  %i = s32[] parameter(1)
  %one = f32[] constant(1)
  ROOT %new = f32[100]{0} scatter(%a, %i, %one), to_apply=%add
}
%copy_twice (a: f32[100]) -> f32[100] {
  %a = f32[100]{0} parameter(0)
  %once = f32[100]{0} copy(%a)
  ROOT %twice = f32[100]{0} copy(%once)
}
%scatter_sum (a: f32[100]) -> f32[25] {
  %a = f32[100]{0} parameter(0)
  ROOT %part = f32[25]{0} reduce-scatter(%a), dimensions={0}, to_apply=%add
}
ENTRY %main (x: f32[100], y: f32[100], i: s32[]) -> f32[] {
  %x = f32[100]{0} parameter(0)
  %y = f32[100]{0} parameter(1)
  %i = s32[] parameter(2)
  INSTRUCTIONS
}
"""
FORMS = {
    "variadic reduce": (
        "ROOT %r = (f32[], f32[], /*index=2*/bf16[100]{0}) fusion(%x, %y), calls=%reduce_two",
        (800 + 208, 1, 0),
    ),
    "nested fusion": ("ROOT %r = f32[] fusion(%x), kind=kCustom, calls=%nested", (40 + 4, 1, 0)),
    "update among outputs": (
        "ROOT %r = (f32[10,10], f32[10]) fusion(%x, %y, %i), calls=%update_one_of_two",
        (44 + 80, 1, 0),
    ),
    "scatter": ("ROOT %r = f32[100]{0} fusion(%x, %i), calls=%scatter_one", (8 + 4, 1, 0)),
    "accumulating cuBLAS": (
        "ROOT %r = (f32[100]{0}, s8[4096]{0}) custom-call(%x, %i, %y), "
        'custom_call_target="__cublas$lt$matmul", output_to_operand_aliasing={{0}: (2, {})}',
        (804 + 400, 1, 0),
    ),
    "Mosaic": (
        'ROOT %r = (f32[100], s8[100]) custom-call(%x, %i, %i), custom_call_target="mosaic_gpu_v2"',
        (404 + 500, 1, 0),
    ),
    "allocation": (
        'ROOT %r = f32[100]{0} custom-call(), custom_call_target="AllocateBuffer"',
        (0, 0, 0),
    ),
    "command buffer": ("ROOT %r = f32[100]{0} call(%x), to_apply=%copy_twice", (1600, 2, 0)),
    "conditional": (
        "ROOT %r = f32[100] conditional(%i, %x, %y), branch_computations={%nested, %copy_twice}",
        (1600, 2, 0),
    ),
    "asynchronous fusion": (
        "%s = ((f32[100]), f32[10], u32[]) fusion-start(%x), kind=kLoop, calls=%tenth\n"
        "ROOT %r = f32[10]{0} fusion-done(%s)",
        (80, 1, 0),
    ),
    "combined all-gather": (
        "%s = ((f32[100], f32[100]), (f32[400], f32[400])) all-gather-start(%x, %y)\n"
        "ROOT %r = (f32[400]{0}, f32[400]{0}) all-gather-done(%s)",
        (800 + 3200, 1, 3200),
    ),
    "wrapped reduce-scatter": (
        "%s = ((f32[100]), f32[25]) async-start(%x), calls=%scatter_sum\n"
        "ROOT %r = f32[25]{0} async-done(%s)",
        (500, 1, 400),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_a_gpu(form):
    instructions, expected = FORMS[form]
    assert count(MODULE.replace("INSTRUCTIONS", instructions)) == expected


def count_on_cards():
    logits = jax.ShapeDtypeStruct((2**13, 2**14), "float32")
    matrix = jax.ShapeDtypeStruct((1024, 1024), "float32")

    def passes(function, x, arity=1, **options):
        hlo = compile_for_gpu(function, *[x] * arity, **options).as_text()
        return round(count(hlo).moved / (4 * x.size), 2)

    found = {
        "matmul": passes(jnp.matmul, matrix, 2),
        "cuBLAS": passes(
            lambda a, b, c: a @ b + c,
            matrix,
            3,
            donate_argnums=2,
            compiler_options={"xla_gpu_enable_triton_gemm": False},
        ),
        "kernel": passes(lambda x: jaxloss.softmax(x, implementation="pallas"), logits),
    }
    for card in A100, H100:
        with as_if_on(card):
            found[card.model] = jax.local_devices()[0].compute_capability
    return found | {"afterwards": jax.local_devices()[0].platform}


@pytest.mark.cuda_compiler
@needs_compiler
def test_programs_compiled_for_a_gpu():
    passes = {"matmul": 3, "cuBLAS": 4, "kernel": 2}
    devices = {"A100": "8.0", "H100": "9.0", "afterwards": "cpu"}
    assert in_subprocess(count_on_cards).result == passes | devices


@pytest.mark.parametrize(("card", "verdict"), [(A100, ""), (H100, "; moved 0.85 by default: met")])
def test_a_line_says_which_implementation_missed(card, verdict):
    targets = Target("moved"), Target("moved", 0.85, default_on=H100)
    plain, xla, auto = (Figures(moved, 1, 0, 0, False) for moved in (100, 120, 80))
    case = cases.on_hidden("fused head", (2, 3, 4), "float32", *targets)
    cells = report.line(Result(case, card, plain, {"xla": xla, "auto": auto}))
    assert len(cells) == len(report.columns(on_mesh=False))
    assert cells[-1] == f"moved 1: missed (xla 1.20){verdict}"


def test_a_seed_decides_the_drawn_shapes():
    first, again, other = (list(map(str, cases.drawn(seed, 5))) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "pip install jax-cuda13"), (["--match=("], "no case")]
)
def test_the_command_says_why_it_cannot_count(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(cards, "HAS_CUDA_COMPILER", False)
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
