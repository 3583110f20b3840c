"""`MeshLayout` as a value, and the layouts that are refused."""

import copy
import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import head_inputs, logits_inputs
from jax import P, lax
from jax.sharding import AxisType
from layouts import BOTH, DATA, MODEL, Place, make_mesh

import jaxloss
from jaxloss import MeshLayout

pytestmark = pytest.mark.smoke

LOGITS, LABELS = logits_inputs((8,), 16).values()
LAYOUTS = [
    MeshLayout(),
    BOTH,
    MeshLayout(("replica", "data")),
    MeshLayout(P("replica", "data")),
    MeshLayout(P(("replica", "data"), None, "sequence"), ("expert", "model")),
]


def test_layouts_are_equal_when_they_mean_the_same():
    assert len({DATA, MeshLayout(("data",), ()), MeshLayout(P("data", None))}) == 1
    assert [a == b for a in LAYOUTS for b in LAYOUTS] == [a is b for a in LAYOUTS for b in LAYOUTS]


def test_copies_and_stored_pickles_are_the_same_layouts():
    stored = (Path(__file__).parents[1] / "data" / "mesh_layouts.pickle").read_bytes()
    for layouts in (copy.deepcopy(LAYOUTS), *map(pickle.loads, (pickle.dumps(LAYOUTS), stored))):
        assert layouts == LAYOUTS
        assert repr(layouts) == repr(LAYOUTS)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch": 0}, TypeError, "batch must name mesh axes"),
        ({"batch": ["a", 1]}, TypeError, "batch must name mesh axes"),
        ({"batch": P(P.UNCONSTRAINED)}, TypeError, "batch must name mesh axes"),
        ({"classes": P("a")}, TypeError, "classes must name mesh axes"),
        ({"batch": ("a", "b"), "classes": "b"}, ValueError, "only one array axis"),
    ],
)
def test_wrong_layouts(arguments, error, message):
    with pytest.raises(error, match=message):
        MeshLayout(**arguments)


@pytest.mark.parametrize("layout", ["data", P("data"), ["data"]], ids=str)
def test_a_layout_must_be_a_mesh_layout(layout):
    _, stats = jaxloss.cross_entropy(LOGITS, LABELS, return_stats=True)
    for call in (
        partial(jaxloss.softmax, LOGITS),
        partial(jaxloss.cross_entropy, LOGITS, LABELS),
        partial(jaxloss.Metrics.from_stats, stats),
        partial(jaxloss.parallelize, jaxloss.softmax, make_mesh()),
    ):
        with pytest.raises(TypeError, match="layout must be a MeshLayout"):
            call(layout=layout)


def test_a_layout_needs_a_mesh_that_has_its_axes():
    with pytest.raises(ValueError, match=r"'data'.*on no mesh.*parallelize"):
        jaxloss.softmax(LOGITS, layout=DATA)
    with jax.set_mesh(make_mesh(x=8)), pytest.raises(ValueError, match=r"'data'.*has \('x',\)"):
        jaxloss.softmax(LOGITS, layout=DATA)
    with pytest.raises(ValueError, match=r"'data'.*has \('i',\)"):
        jax.pmap(partial(jaxloss.softmax, layout=DATA), "i")(LOGITS)


def test_batch_cannot_split_more_axes_than_the_rows_have():
    with jax.set_mesh(make_mesh()), pytest.raises(ValueError, match=r"row axis 1.*1 row axes"):
        jaxloss.softmax(LOGITS, layout=MeshLayout(P("data", "model")))


def test_wrong_uses_of_parallelize():
    mesh = make_mesh()
    with pytest.raises(TypeError, match="function must be callable"):
        jaxloss.parallelize("softmax", mesh, BOTH)
    with pytest.raises(TypeError, match="mesh must be"):
        jaxloss.parallelize(jaxloss.softmax, jax.devices(), BOTH)
    with pytest.raises(ValueError, match="but the mesh has"):
        jaxloss.parallelize(jaxloss.softmax, mesh, MeshLayout("x"))
    parallel = jaxloss.parallelize(jaxloss.softmax, mesh, BOTH)
    with pytest.raises(TypeError, match="already given"):
        parallel(LOGITS, layout=BOTH)
    with jax.set_mesh(make_mesh(x=8)), pytest.raises(ValueError, match="parallelize was given"):
        parallel(LOGITS)
    with pytest.raises(ValueError, match="parallelize was given"):
        jax.shard_map(parallel, mesh=mesh, in_specs=P(), out_specs=P())(LOGITS)


@pytest.mark.parametrize(
    ("layout", "labels_spec", "message"),
    [
        (DATA, P(), r"logits has its classes split over .*'model'.*the layout says \(\)"),
        (MeshLayout("model", "data"), P(), "logits has its row axis 0.*leave layout out"),
        (None, P("model"), "another input says|splits different axes"),
    ],
)
def test_explicit_types_that_contradict(layout, labels_spec, message):
    with jax.set_mesh(make_mesh(AxisType.Explicit)), pytest.raises(ValueError, match=message):
        arrays = jax.device_put((LOGITS, LABELS), (P("data", "model"), labels_spec))
        jaxloss.cross_entropy(*arrays, layout=layout)


@pytest.mark.parametrize("implementation", ["pallas", "gpu_interpret", "tpu_interpret"])
def test_a_named_kernel_needs_a_layout_on_auto_axes(implementation):
    with pytest.raises(ValueError, match=f"{implementation}.*layout="):
        Place("auto_unnamed").call(jaxloss.softmax, x=LOGITS, implementation=implementation)


@pytest.mark.parametrize(
    "mapper",
    [
        partial(jax.pmap, axis_name="model"),
        partial(jax.vmap, axis_name="model"),
        lambda f: jax.shard_map(
            f, mesh=make_mesh(), in_specs=P(None, "model"), out_specs=P(), check_vma=False
        ),
    ],
    ids=["pmap", "vmap", "unchecked"],
)
def test_a_class_axis_needs_a_checked_map(mapper):
    with pytest.raises(ValueError, match="check_vma=True"):
        mapper(partial(jaxloss.log_softmax, layout=MODEL))(LOGITS)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"head": P()}, "classes over mesh axis 'model', but head is the same"),
        ({"hidden": P(), "labels": P()}, "rows over mesh axis 'data', but they are the same"),
        ({"labels": P("model")}, "labels varies over mesh axis 'model'"),
    ],
)
def test_shards_that_contradict(specs, message):
    place = Place("shard_map", BOTH, (("data", 2), ("model", 2)), tuple(specs.items()))
    with pytest.raises(ValueError, match=message):
        place.call(jaxloss.linear_cross_entropy, **head_inputs((8,), 16))


def on_shards(function, **options):
    specs = {"in_specs": P("data", "model"), "out_specs": P()}
    return jax.jit(jax.shard_map(function, mesh=make_mesh(), **specs | options))(LOGITS)


def test_a_denominator_must_be_global():
    def loss(logits):
        own = lax.axis_index("data") + 1
        return jaxloss.cross_entropy(logits, LABELS[:4], denominator=own, layout=BOTH)

    with pytest.raises(ValueError, match=r"denominator varies.*psum"):
        on_shards(loss)


def test_host_labels_are_judged_against_all_shards():
    def loss(label, logits):
        return jaxloss.cross_entropy(logits, np.full(4, label), layout=BOTH)

    assert np.isfinite(on_shards(partial(loss, 15)))
    with pytest.raises(ValueError, match=r"labels must lie in \[0, 16\)"):
        on_shards(partial(loss, 16))


def test_the_classes_of_a_shard_cannot_be_padded():
    def loss(logits):
        layout = MeshLayout(classes=("model", "data"))
        return jaxloss.cross_entropy(logits[:, :3], LABELS % 3, layout=layout)

    with pytest.raises(ValueError, match="3 classes 2 ways further"):
        on_shards(loss, in_specs=P(None, "model"), axis_names={"model"})


def test_axis_names_may_be_lists():
    layout = MeshLayout(batch=["replica", "data"], classes=["model"])
    assert layout == MeshLayout(batch=("replica", "data"), classes="model")
    assert pickle.loads(pickle.dumps(layout)) == layout
