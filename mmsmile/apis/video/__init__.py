"""Decoding of video files, and encoding of annotated ones, one frame at a time."""
