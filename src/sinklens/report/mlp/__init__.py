"""What each condition does to the activations of the MLPs."""
