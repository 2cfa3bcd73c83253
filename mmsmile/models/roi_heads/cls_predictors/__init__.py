"""Classifiers for `FewShotRoIHead`.

Each maps (R, D) RoI features to (R, C + 1) logits, for C foreground classes and then background.
"""
