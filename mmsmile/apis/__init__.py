"""High-level Python API for training, inference, evaluation and export."""
