"""A file per topic: its charts, its findings, and the `Section` that `sections.py` lists."""
