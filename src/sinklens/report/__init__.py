"""Figures and pages, drawn from Datasets alone."""
