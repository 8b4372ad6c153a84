"""What kinds of head a model has, and how each kind takes the filler."""
