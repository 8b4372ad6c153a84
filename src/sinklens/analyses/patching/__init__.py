"""Activation patching: which layers and heads carry the filler's effect to the output."""
