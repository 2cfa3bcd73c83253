"""The HTML report. Does not import torch."""
