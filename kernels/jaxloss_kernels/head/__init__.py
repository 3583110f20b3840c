"""The fused head: logits are made a tile at a time, used, and forgotten."""

from jaxloss_kernels.head.source import Head, Strategy

__all__ = ["Head", "Strategy"]
