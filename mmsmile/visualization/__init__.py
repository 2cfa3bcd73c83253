"""Visualization of detections. Nothing here imports torch."""
