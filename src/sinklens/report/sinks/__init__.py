"""Sinks and massive activations, under each condition."""
