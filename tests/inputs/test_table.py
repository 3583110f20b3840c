"""The table of inputs is all that checks, layouts and the head know of an input."""

import jax
import numpy as np
import pytest
from helpers import assert_close, expect, head_inputs, uniform

import jaxloss
from jaxloss._inputs.table import TABLE, Per
from jaxloss._run.softmax import SoftmaxCall


def test_an_unknown_input_is_refused():
    with pytest.raises(KeyError, match="'mask' is not in the table"):
        SoftmaxCall((0,), None, "xla", False).run({"logits": np.ones(3), "mask": np.ones(3, bool)})


def test_one_entry_makes_an_option_per_row(monkeypatch):
    monkeypatch.setitem(TABLE, "z_loss", TABLE["z_loss"]._replace(per=Per.ROW))
    inputs, z_loss = head_inputs((5, 3), 11), uniform(0, (5, 3))
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    loss = jaxloss.parallelize(
        jaxloss.linear_cross_entropy, mesh, jaxloss.MeshLayout("data", "model")
    )
    assert_close(
        loss(**inputs, z_loss=z_loss), expect("linear_cross_entropy", **inputs, z_loss=z_loss)[0]
    )
    with pytest.raises(ValueError, match=r"z_loss must have shape \(5, 3\)"):
        loss(**inputs, z_loss=z_loss[0])
