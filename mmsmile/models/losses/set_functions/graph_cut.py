"""Graph cut."""

from torch import Tensor

from mmsmile.models.losses.set_functions import ClassSets, intra, supports_padding


@intra
@supports_padding
def gc(sets: ClassSets, lam: float) -> Tensor:
    """Compute the graph cut function.

    f(A_k) = Σ_{i ∈ A_k, j ∉ A_k} S_ij − λ Σ_{i, j ∈ A_k} S_ij

    Args:
        sets: The embeddings grouped by class.
        lam: λ, the weight of the similarities within a class.

    Returns:
        A scalar, reduced over the classes k.
    """
    intra_total = sets.totals.diagonal().sum()
    intra_pair_count = sets.sizes.square().sum()
    cut_total = sets.totals.sum() - intra_total
    cut_pair_count = sets.sizes.sum().square() - intra_pair_count
    return sets.reduce(cut_total, cut_pair_count) - lam * sets.reduce(intra_total, intra_pair_count)
