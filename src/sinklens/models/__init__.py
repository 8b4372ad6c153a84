"""Checkpoints, model families, and the back ends that run a block."""
