"""What the derivative rules need of `vmap` and transposition, and JAX lacks."""
