"""Seeded random combinations of shapes, types and options, against the reference."""

import jax.numpy as jnp
import numpy as np
from helpers import (
    check,
    class_ids,
    dense_targets,
    head_inputs,
    normal,
    teacher_inputs,
    traced_options,
    uniform,
)
from hypothesis import given, settings
from hypothesis import strategies as st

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
    chosen = {name: offered[name] for name in names if draw(st.booleans())}
    scalars = [name for name, value in chosen.items() if name != "weights" and not value.ndim]
    static = {name: float(chosen[name]) for name in scalars if draw(st.booleans())}
    wrt = [name for name in chosen if name not in static and draw(st.booleans())]
    padding = draw(st.just(0) | st.integers(0, classes - 2))
    return wrt, chosen | static | {"num_classes": classes - padding}


REDUCTIONS = st.sampled_from(
    [{}, {"reduction": "none"}, {"reduction": "sum"}, {"denominator": np.float32(3)}]
)
ALL_OPTIONS = list(traced_options((), 1))


@st.composite
def logits_calls(draw, shapes):
    rows, classes, seed = draw(shapes), draw(CLASSES), draw(SEEDS)
    wrt, arguments = draw(options(rows, classes, ALL_OPTIONS))
    labels = class_ids(seed, rows, arguments["num_classes"], draw(st.sampled_from([0, 0.4])))
    present = np.ones((*rows, 1), bool) & (np.arange(classes) < arguments["num_classes"])
    if draw(st.booleans()):
        arguments["where"] = (uniform(seed, present.shape) > 0.8) | (
            labels[..., None] == np.arange(classes)
        )
        present &= arguments["where"]
    if draw(st.booleans()):
        labels = dense_targets(seed, present.shape) * present
    arguments |= {"logits": normal(seed, present.shape, draw(DTYPES), 3.0), "labels": labels}
    return "cross_entropy", ["logits", *wrt], arguments | draw(REDUCTIONS)


@st.composite
def head_calls(draw, shapes):
    rows, classes, seed, dtype = draw(shapes), draw(CLASSES), draw(SEEDS), draw(DTYPES)
    name = draw(st.sampled_from(["cross_entropy"] * 2 + ["log_probs", "distillation_loss"]))
    names = {"log_probs": ["softcap", "temperature"], "distillation_loss": ["weights", "softcap"]}
    wrt, arguments = draw(options(rows, classes, names.get(name, ALL_OPTIONS)))
    arguments |= head_inputs(rows, classes, dtype, seed=seed, features=draw(st.integers(1, 40)))
    ignored = draw(st.sampled_from([0, 0.4]))
    arguments["labels"] = class_ids(seed, rows, arguments["num_classes"], ignored)
    if draw(st.booleans()):
        arguments |= {"head": arguments["head"].T, "transpose_head": True}
    if draw(st.booleans()):
        arguments["bias"] = normal(seed, classes, dtype)
        wrt.append("bias")
    if name == "log_probs":
        arguments["return_entropy"] = draw(st.booleans())
    else:
        arguments |= draw(REDUCTIONS) | {"strategy": draw(st.sampled_from(["speed", "memory"]))}
    if name == "distillation_loss":
        del arguments["labels"]
        arguments |= teacher_inputs(rows, classes, dtype) | {
            "beta": draw(st.sampled_from([0, 0.6, 1]))
        }
    trained = draw(st.sampled_from([["hidden", "head"], ["hidden"]]))
    return f"linear_{name}", trained + wrt, arguments


@settings(max_examples=40)
@given(logits_calls(FEW_ROWS | st.tuples(st.integers(100, 300))))
def test_logits(call):
    name, wrt, arguments = call
    check(name, wrt, **arguments)


@settings(max_examples=15)
@given(head_calls(ROWS))
def test_heads(each_tiling, call):
    name, wrt, arguments = call
    check(name, wrt, **arguments)


@settings(max_examples=6)
@given(logits_calls(FEW_ROWS) | head_calls(FEW_ROWS))
def test_kernels(interpreter, call):
    name, wrt, arguments = call
    check(name, wrt, implementation=interpreter, **arguments)
