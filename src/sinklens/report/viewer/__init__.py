"""One head's pattern, plain beside filled, drawn by circuitsvis."""
