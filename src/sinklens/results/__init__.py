"""Storing results, their provenance, and statistics over prompts."""
