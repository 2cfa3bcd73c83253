"""Errors, file I/O, image decoding, hashing and device helpers."""
