"""Metrics in MMDetection's `METRICS` registry."""
