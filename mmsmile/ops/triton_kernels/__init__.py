"""Triton kernels of the operators. They are imported only on a GPU."""
