"""What the derivative rules need of `vmap`, transposition and lowering, and JAX lacks."""
