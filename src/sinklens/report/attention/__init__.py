"""Where attention goes, with and without the filler."""
