"""What compiled programs send between devices, and what they hold on each."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collectives import collectives_in
from cuda_compile import gpus, in_subprocess, needs_compiler
from helpers import IGNORED, dense_targets, head_inputs, logits_inputs, normal, traced_options
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from layouts import BOTH, DATA, MODEL, Place, make_mesh
from programs import work_meter

import jaxloss
from jaxloss import MeshLayout

BUDGETED = ["explicit", "auto", "shard_map", "parallelize"]
HELD = logits_inputs((16,), 400)


def kinds(place, name, wrt=None, **arguments):
    """The collectives of the value and gradients, but for the sums of scalars."""
    found = collectives_in(place.compile(name, wrt, **arguments))
    return [collective.kind for collective in found if collective.largest > 1]


@pytest.mark.smoke
@pytest.mark.parametrize("how", BUDGETED)
def test_cross_entropy_merges_once_and_its_gradient_sends_nothing(how):
    (merge,) = collectives_in(Place(how, MODEL).compile("cross_entropy", **HELD))
    assert (merge.kind, merge.shapes) == ("all-reduce", [(4, 3, 16)])


@pytest.mark.parametrize("labels", [HELD["labels"], dense_targets(0, (16, 400))], ids=np.ndim)
def test_options_join_the_one_merge(labels):
    arguments = HELD | traced_options((16,), 400) | {"labels": labels}
    assert kinds(Place("explicit"), "cross_entropy", **arguments) == ["all-reduce"]


@pytest.mark.parametrize("sizes", [(("data", 8),), (("data", 8), ("model", 1))], ids=len)
def test_data_parallel_logits_send_only_scalars(sizes):
    assert not kinds(
        Place("explicit", [DATA, BOTH][len(sizes) - 1], sizes), "cross_entropy", **HELD
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_takes_one_collective_each_way(name):
    assert kinds(Place("auto"), name, x=HELD["logits"]) == ["all-reduce"] * 2
    assert kinds(Place("auto"), name, [], x=HELD["logits"]) == ["all-reduce"]


@pytest.mark.parametrize(
    ("how", "strategy"),
    [("explicit", "speed"), ("auto", "memory"), ("shard_map", "speed"), ("parallelize", "memory")],
)
def test_the_head_merges_once_a_chunk_and_reduces_its_gradients_outside_the_loop(how, strategy):
    arguments = head_inputs((8192,), 4 * 5000, features=24) | {"strategy": strategy}
    found = collectives_in(Place(how).compile("linear_cross_entropy", **arguments))
    assert {collective.kind for collective in found} == {"all-reduce"}
    ((merged,),) = [collective.shapes for collective in found if collective.in_loop]
    assert merged[:2] == (4, 3) and merged[2] < 4096
    outside = [shape for each in found if not each.in_loop for shape in each.shapes if shape]
    assert sorted(outside) == [(24, 5000), (4096, 24)]


def test_a_frozen_head_has_no_reduction():
    arguments = head_inputs((64,), 400, features=24)
    found = collectives_in(Place("explicit").compile("linear_log_probs", ["hidden"], **arguments))
    assert [shape for each in found for shape in each.shapes if shape] == [(4, 3, 32), (32, 24)]


def test_a_head_stored_as_in_fsdp_is_gathered_once_and_only_over_the_data_axis():
    place = Place("explicit", specs=(("head", P("data", "model")),))
    arguments = head_inputs((4096,), 400, features=24)
    found = collectives_in(place.compile("linear_cross_entropy", **arguments))
    (gather,) = [collective for collective in found if collective.kind != "all-reduce"]
    assert (gather.kind, gather.shapes, gather.in_loop) == ("all-gather", [(24, 100)], False)


@pytest.mark.parametrize("how", ["auto_unnamed", "auto"])
def test_sequences_are_never_gathered(how):
    place = Place(how, MeshLayout(P("data", "model")))
    arguments = head_inputs((2, 4096), 5000) | {"bias": normal(0, 5000)}
    for strategy in ("speed", "memory"):
        found = kinds(place, "linear_cross_entropy", **arguments, strategy=strategy)
        assert set(found) == {"all-reduce"}
    assert not kinds(place, "cross_entropy", **logits_inputs((2, 8), 400))


def test_memory_and_arithmetic_shrink_with_the_mesh():
    def costs(data, model):
        place = Place("explicit", BOTH, (("data", data), ("model", model)))
        compiled = place.compile("cross_entropy", **logits_inputs((256,), 4096))
        memory = compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return np.array([held + memory.temp_size_in_bytes, compiled.cost_analysis()["flops"]])

    assert (costs(2, 4) < 1.1 * costs(1, 1) / 8).all()


def test_each_data_shard_skips_its_own_ignored_rows():
    hidden, head, labels = head_inputs((2, 2048), 16, features=4).values()
    loss = jaxloss.parallelize(jaxloss.linear_cross_entropy, make_mesh(data=2, model=2), BOTH)
    step = jax.value_and_grad(loss, (0, 1))
    multiplications = work_meter("dot_general", step, hidden, head, labels)
    everything = multiplications(hidden, head, labels)
    # Over all devices: nothing is computed twice, unless the logits are made again.
    assert everything / (labels.size * head.size) in (3, 4)
    labels[0, ::2], labels[1] = IGNORED, IGNORED
    assert multiplications(hidden, head, labels) == everything / 4


def shaped_on(mesh, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_kernel_is_lowered_for_one_shard(platform):
    mesh = make_mesh(AxisType.Explicit)
    logits = shaped_on(mesh, (64, 4096), jnp.bfloat16, "data", "model")
    labels = shaped_on(mesh, (64,), jnp.int32, "data")
    step = jax.grad(lambda *arrays: jaxloss.cross_entropy(*arrays, implementation="pallas"))
    text = jax.jit(step).trace(logits, labels).lower(lowering_platforms=(platform,)).as_text()
    kernels = re.findall(r"custom_call @(?:mosaic_gpu|tpu_custom_call).*", text)
    assert len(kernels) == 2
    assert all("tensor<32x1024xbf16>" in kernel for kernel in kernels)


ROWS, FEATURES, CLASSES = 65536, 8192, 262144


def compile_for_eight_h100s(data, model, options):
    """The collectives, and the bytes of a device's arguments, results and temporaries."""
    mesh = Mesh(gpus(8).reshape(data, model), ("data", "model"), (AxisType.Explicit,) * 2)
    step = jax.value_and_grad(lambda *all: jaxloss.linear_cross_entropy(*all, **options), (0, 1))
    arrays = (
        shaped_on(mesh, (ROWS, FEATURES), jnp.bfloat16, "data"),
        shaped_on(mesh, (FEATURES, CLASSES), jnp.bfloat16, None, "model"),
        shaped_on(mesh, (ROWS,), jnp.int32, "data"),
    )
    compiled = jax.jit(step).lower(*arrays).compile()
    memory = compiled.memory_analysis()
    parts = [getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "output", "temp")]
    return collectives_in(compiled), parts


@pytest.mark.cuda_compiler
@needs_compiler
@pytest.mark.parametrize(
    ("data", "model", "options"),
    [(8, 1, {}), (1, 8, {"strategy": "memory"}), (2, 4, {"implementation": "pallas"})],
    ids=str,
)
def test_eight_h100s(data, model, options):
    found, (arguments, _, temporaries) = in_subprocess(
        compile_for_eight_h100s, data, model, options
    ).result
    hidden, head = 2 * ROWS // data * FEATURES, 2 * FEATURES * CLASSES // model
    assert arguments == hidden + head + 4 * ROWS // data
    assert {kind for kind, *_ in found} == {"all-reduce"}
    looped = [shapes for _, shapes, _, in_loop in found if in_loop]
    assert [math.prod(shapes[0]) // 4096 for shapes in looped] == [3 * model] * (model > 1)
    sent = sum(size for _, _, size, in_loop in found if not in_loop)
    assert sent == pytest.approx(hidden * (model > 1) + head * (data > 1), abs=8)
    logits = 4 * ROWS * CLASSES // 8
    assert temporaries < 2 * (head + hidden) + logits / 2
