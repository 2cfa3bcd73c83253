"""Metrics as functions of arrays. Nothing here imports torch."""
