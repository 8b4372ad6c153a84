"""A plan for the KV cache: which KV heads need every token, and which only a window."""
