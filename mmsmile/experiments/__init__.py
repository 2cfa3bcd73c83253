"""Sweeps, and reports on their runs. Only the `sweep` subpackage imports torch."""
