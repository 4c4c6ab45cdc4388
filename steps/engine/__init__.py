"""The build system: steps, action keys, build records, stores and sandboxes. It is independent of neural networks."""
