"""ONNX files: tracing, quantization and verification, and inference without torch."""
