"""Download, strict loading and adaptation of model weights."""
