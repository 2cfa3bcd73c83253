"""Facility location."""

from torch import Tensor

from mmsmile.models.losses.set_functions import ClassSets, intra, supports_padding


@intra
@supports_padding
def fl(sets: ClassSets, lam: float) -> Tensor:
    """Compute the facility location function.

    f(A_k) = Σ_{i ∉ A_k} max_{j ∈ A_k} S_ij

    Args:
        sets: The embeddings grouped by class.
        lam: Unused.

    Returns:
        A scalar, reduced over the classes k.
    """
    return sets.reduce((sets.nearest * sets.outside).sum(), sets.outside.sum())
