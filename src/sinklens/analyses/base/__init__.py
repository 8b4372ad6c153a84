"""What every analysis is built from."""
