"""Tracing a sink to the heads and neurons that make it."""
