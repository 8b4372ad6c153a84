"""Changes to a model as it runs. Each is a small frozen value, and a condition has any number."""
