"""Training, testing and inference on MMEngine's runner."""
