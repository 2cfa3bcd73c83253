"""The `task` block of a config. Nothing here imports torch."""
