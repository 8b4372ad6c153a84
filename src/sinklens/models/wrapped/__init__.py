"""Any other causal model, run on transformers' own decoder layers with no code of its own."""
