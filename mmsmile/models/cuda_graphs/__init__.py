"""Recording and replay of static-shape computations as CUDA graphs."""
