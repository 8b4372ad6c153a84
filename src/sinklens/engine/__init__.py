"""The one engine: to measure, to patch and to generate are all to take runs up the blocks."""
