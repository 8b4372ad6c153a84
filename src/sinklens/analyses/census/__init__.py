"""What each head does, read from its weights (Elhelo and Geva 2024)."""
