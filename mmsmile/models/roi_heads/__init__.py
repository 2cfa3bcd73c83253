"""The RoI head and its optional submodules."""
