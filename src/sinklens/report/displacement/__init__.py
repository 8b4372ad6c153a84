"""How the filler moves the outputs of heads."""
