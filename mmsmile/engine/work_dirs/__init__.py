"""The files in a run's work directory."""
