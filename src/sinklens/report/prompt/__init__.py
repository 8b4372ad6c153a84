"""The page of one prompt, and the table of them all."""
