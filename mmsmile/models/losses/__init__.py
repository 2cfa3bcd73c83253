"""Losses on RoI embeddings.

A loss is a module registered in `MODELS`, which `CombHead` calls as `loss(embeddings, labels)`.
To add one, write a module here, which `register_all_modules` imports, or list your module in a
config's `custom_imports`. SMILe's set functions are in `set_functions`.
"""
