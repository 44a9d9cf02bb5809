"""The tracer behind `sparsevox.pytorch.compile`."""
