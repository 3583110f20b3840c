"""What the derivative rules need of `vmap`, `checkpoint` and transposition, and JAX lacks."""
