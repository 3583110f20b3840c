"""What the GPU and TPU back ends share: how a kernel is described, batched and called."""
