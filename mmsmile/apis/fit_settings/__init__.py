"""Settings that `fit` derives from the training data and from a base model."""
