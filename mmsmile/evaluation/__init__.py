"""Metrics and the files that store their results."""
