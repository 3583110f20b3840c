"""Seeded random combinations of shapes, types and options, against the reference."""

import os

import jax.numpy as jnp
import numpy as np
from helpers import (
    check,
    check_top_k,
    class_ids,
    dense_targets,
    head_inputs,
    normal,
    on_grid,
    teacher_inputs,
    traced_options,
    uniform,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from row_functions import blended, curved

DRAWS = int(os.environ.get("JAXLOSS_DRAWS", 1))
DTYPES = st.sampled_from([np.float32, jnp.bfloat16, np.float16])
SEEDS = st.integers(0, 2**16)
# Sizes within one tile, around a tile's edge, and over several tiles.
CLASSES = st.integers(2, 130) | st.sampled_from([511, 512, 1024, 1025]) | st.integers(1026, 3300)
FEW_ROWS = st.lists(st.integers(1, 5), max_size=3).map(tuple)
ROWS = FEW_ROWS | st.tuples(st.integers(1000, 2300))


@st.composite
def options(draw, rows, classes, names):
    """Some of the options in `names`: those to differentiate, and all of them."""
    offered = traced_options(rows, classes)
    offered["weights"] *= uniform(draw(SEEDS), rows) > 0.7
    offered["label_weight"] = np.float32(0.5)
    for name in ("temperature", "label_smoothing", "z_loss", "label_weight"):
        if name in names and draw(st.booleans()):
            offered[name] = offered[name] * uniform(draw(SEEDS), rows, 1, 2)
    chosen = {name: offered[name] for name in names if draw(st.booleans())}
    scalars = [name for name, value in chosen.items() if name != "weights" and not value.ndim]
    static = {name: float(chosen[name]) for name in scalars if draw(st.booleans())}
    wrt = [name for name in chosen if name not in static and draw(st.booleans())]
    padding = draw(st.just(0) | st.integers(0, classes - 2))
    return wrt, chosen | static | {"num_classes": classes - padding}


REDUCTIONS = st.sampled_from(
    [{}, {"reduction": "none"}, {"reduction": "sum"}, {"denominator": np.float32(3)}]
)
OPTIONS = {
    "cross_entropy": list(traced_options((), 1)),
    "log_probs": ["softcap", "temperature"],
    "distillation_loss": ["weights", "softcap", "temperature", "label_weight"],
    "row_loss": ["weights", "softcap", "temperature"],
    "top_k": ["softcap", "temperature"],
}


@st.composite
def labels_for(draw, name, rows, classes):
    several = draw(st.sampled_from([(), (2,), (40,)])) if name in ("log_probs", "row_loss") else ()
    return class_ids(draw(SEEDS), rows + several, classes, draw(st.sampled_from([0, 0.4])))


def labelled_among(ids, labels, rows):
    """Which of `ids`, on a last axis, are labels of their row."""
    return (labels.reshape(*rows, -1, 1) == ids[..., None, :]).any(-2)


@st.composite
def logits_calls(draw, shapes):
    rows, classes, seed = draw(shapes), draw(CLASSES), draw(SEEDS)
    name = draw(st.sampled_from(["cross_entropy"] * 3 + ["log_probs"]))
    wrt, arguments = draw(options(rows, classes, OPTIONS[name]))
    labels = draw(labels_for(name, rows, arguments["num_classes"]))
    present = np.ones((*rows, 1), bool) & (np.arange(classes) < arguments["num_classes"])
    if draw(st.booleans()):
        labelled = labelled_among(np.arange(classes), labels, rows)
        arguments["where"] = (uniform(seed, present.shape) > 0.8) | labelled
        present &= arguments["where"]
    if name == "log_probs":
        arguments["return_entropy"] = draw(st.booleans())
    else:
        arguments |= draw(REDUCTIONS)
        labels = dense_targets(seed, present.shape) * present if draw(st.booleans()) else labels
    arguments |= {"logits": normal(seed, present.shape, draw(DTYPES), 3.0), "labels": labels}
    return name, ["logits", *wrt], arguments


@st.composite
def head_calls(draw, shapes):
    rows, classes, seed, dtype = draw(shapes), draw(CLASSES), draw(SEEDS), draw(DTYPES)
    name = draw(st.sampled_from(list(OPTIONS)))
    wrt, arguments = draw(options(rows, classes, OPTIONS[name]))
    real = arguments["num_classes"]
    arguments |= head_inputs(rows, classes, dtype, seed=seed, features=draw(st.integers(1, 40)))
    arguments["labels"] = draw(labels_for(name, rows, real))
    arguments["strategy"] = draw(st.sampled_from(["speed", "memory"]))
    arguments["chunk_size"] = draw(
        st.sampled_from([None, 3 + np.prod(rows, dtype=int).item() // 5])
    )
    if dtype is np.float32 and draw(st.booleans()):
        arguments["dtype"] = draw(DTYPES)
    if draw(st.booleans()):
        arguments |= {"head": arguments["head"].T, "transpose_head": True}
    if draw(st.booleans()):
        arguments["bias"] = normal(seed, classes, dtype)
        wrt.append("bias")
    if draw(st.booleans()):
        ids = class_ids(seed + 1, (*rows, draw(st.sampled_from([1, 30]))), real, 0.2)
        kept = labelled_among(ids, arguments["labels"], rows) | (ids == 0)
        arguments["exclude"] = np.where(kept, -1, ids)

    if name == "log_probs":
        arguments["return_entropy"] = draw(st.booleans())
    elif name == "top_k":
        del arguments["labels"]
        arguments = on_grid(arguments) | {"k": draw(st.integers(1, min(real, 70)))}
    else:
        arguments |= draw(REDUCTIONS)
    if name == "row_loss":
        arguments |= {
            "function": draw(st.sampled_from([curved, blended])),
            "data": normal(seed, rows),
        }
        wrt += ["data"] * draw(st.booleans())
    if name == "distillation_loss":
        if "label_weight" not in arguments and draw(st.booleans()):
            del arguments["labels"]
        arguments |= teacher_inputs(rows, draw(st.sampled_from([classes, real, real + 9])), dtype)
        arguments["beta"] = draw(st.sampled_from([0, 0.6, 1]))
    trained = draw(st.sampled_from([["hidden", "head"], ["hidden"]]))
    return f"linear_{name}", trained + wrt, arguments


def check_call(name, wrt, arguments, **more):
    if name == "linear_top_k":
        check_top_k(wrt, **arguments, **more)
    else:
        check(name, wrt, **arguments, **more)


@settings(max_examples=40 * DRAWS)
@given(logits_calls(FEW_ROWS | st.tuples(st.integers(100, 300))))
def test_logits(call):
    check_call(*call)


@settings(max_examples=15 * DRAWS)
@given(head_calls(ROWS))
def test_heads(each_tiling, call):
    check_call(*call)


@settings(max_examples=6 * DRAWS)
@given(logits_calls(FEW_ROWS) | head_calls(FEW_ROWS))
def test_kernels(interpreter, call):
    check_call(*call, implementation=interpreter)
