"""Replaying a step as CUDA graphs: `cuda.graph`, and its use by `fit`."""
