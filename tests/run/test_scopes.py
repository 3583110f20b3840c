"""A profile names each pass."""

import jax
from helpers import head_inputs

import jaxloss


def test_the_passes_of_a_head_are_named_in_the_compiled_program():
    step = jax.jit(jax.value_and_grad(jaxloss.linear_cross_entropy, (0, 1)))
    text = step.lower(*head_inputs((1100,), 5000).values()).compile().as_text()
    for scope in (
        "take_chunk",
        "head_logits",
        "fold_cross_entropy",
        "write_gradient",
        "head_gradients",
    ):
        assert f"/{scope}/" in text
