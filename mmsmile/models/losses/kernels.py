"""Similarity kernels."""

import torch
from torch import Tensor

KERNELS = ("cosine", "euclidean", "rbf")


def compute_similarities(embeddings: Tensor, kernel: str, sigma: float = 1.0) -> Tensor:
    """Compute the similarity of each pair of embeddings.

    Args:
        embeddings: (N, D) vectors z.
        kernel: "cosine" for cos(z_i, z_j), "euclidean" for −‖z_i − z_j‖, or "rbf" for
            exp(−‖z_i − z_j‖² / 2σ²).
        sigma: The bandwidth σ of the RBF kernel.

    Returns:
        The (N, N) similarity matrix.
    """
    if kernel == "cosine":
        normalized = normalize_vectors(embeddings)
        return normalized @ normalized.T
    products = embeddings @ embeddings.T
    # Taking the norms from the same product makes a vector's distance to itself exactly 0.
    squared_norms = products.diagonal()
    squared_distances = (squared_norms[:, None] + squared_norms - 2 * products).clamp(min=0)
    if kernel == "rbf":
        return torch.exp(-squared_distances / (2 * sigma**2))
    # The derivative of the square root is infinite at 0, so duplicates are masked before it.
    is_distinct = squared_distances > 0
    return -squared_distances.where(is_distinct, 1).sqrt() * is_distinct


def normalize_vectors(embeddings: Tensor) -> Tensor:
    """Scale each vector to unit L2 norm.

    A zero vector is divided by 1, because dividing it by a small ε would overflow the gradient.

    Args:
        embeddings: (N, D) vectors.

    Returns:
        (N, D) unit or zero vectors.
    """
    norms = embeddings.norm(dim=1, keepdim=True)
    return embeddings / norms.where(norms > 0, 1)
