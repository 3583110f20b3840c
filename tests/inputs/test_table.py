"""The table of inputs is all that checks, layouts and the head know of an input."""

import numpy as np
import pytest

from jaxloss._run.softmax import SoftmaxCall


def test_an_unknown_input_is_refused():
    with pytest.raises(KeyError, match="'mask' is not in the table"):
        SoftmaxCall((0,), None, "xla", False).run({"logits": np.ones(3), "mask": np.ones(3, bool)})
