"""The page of one head: what every result says of it."""
