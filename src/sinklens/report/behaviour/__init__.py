"""What each condition does to the answers."""
