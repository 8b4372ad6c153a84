"""Studies: settings in, a run folder out."""
