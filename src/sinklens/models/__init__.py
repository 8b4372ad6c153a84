"""Model families, checkpoints, and the block-by-block pass."""
