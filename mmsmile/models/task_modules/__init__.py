"""Padding, assignment, sampling and augmentation of boxes."""
