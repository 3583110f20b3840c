"""Running the kernel in JAX's TPU interpreter, from any program on any platform."""

import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

# The interpreter keeps its simulated memory in a global.
_interpreter = threading.Lock()


def checks(cores: int) -> pltpu.InterpretParams:
    """Padding and fresh buffers hold NaN, and a race or an access out of bounds is reported."""
    return pltpu.InterpretParams(
        detect_races=True,
        out_of_bounds_reads="raise",
        uninitialized_memory="nan",
        num_cores_or_threads=cores,
    )


def on_host(call: Callable[[Any], Any], inputs: Any, output_types: Any) -> Any:
    """`call(inputs)` as a program of its own, which the enclosing one sees as a pure function.

    Inline, the interpreter's effects would keep unused passes alive, and its barriers would wait
    for devices that skip a chunk of rows.
    """
    program = jax.jit(call)

    def run(inputs: Any) -> Any:
        with _interpreter, jax.set_mesh(None), jax.enable_x64(False):
            try:
                return jax.device_get(program(inputs))
            finally:
                pltpu.reset_tpu_interpret_mode_state()

    return jax.pure_callback(run, output_types, inputs)
