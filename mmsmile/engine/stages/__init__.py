"""Lookup and validation of the training stages on which a config depends."""
