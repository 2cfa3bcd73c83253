"""The HTML error report of `evaluate --out` and `fit --val`. Nothing here imports torch."""
