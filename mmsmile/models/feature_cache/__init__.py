"""Caching of the outputs of frozen modules."""
