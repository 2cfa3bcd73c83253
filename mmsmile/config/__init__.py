"""Config loading, validation, resolution and hashing."""
