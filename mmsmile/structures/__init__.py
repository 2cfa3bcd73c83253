"""Plain data types for annotations, detections and results. Nothing here imports torch."""
