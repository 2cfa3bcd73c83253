"""Optimizer constructors and wrappers."""
