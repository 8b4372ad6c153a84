"""Reading prompts, and splicing fillers into them as token ids."""
