"""Transactional writes of a command's output files."""
