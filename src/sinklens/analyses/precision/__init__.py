"""A plan for precision: what rounding costs, where, and which modules to leave exact."""
