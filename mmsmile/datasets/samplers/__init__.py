"""Batch and episode samplers."""
