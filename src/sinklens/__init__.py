"""See what meaningless tokens do inside a language model."""
