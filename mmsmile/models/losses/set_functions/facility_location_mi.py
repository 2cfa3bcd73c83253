"""Facility location mutual information."""

from torch import Tensor

from mmsmile.models.losses.set_functions import ClassSets, inter, supports_padding


@inter
@supports_padding
def flmi(sets: ClassSets, lam: float) -> Tensor:
    """Compute the facility location mutual information.

    I(A_k, A_l) = Σ_{i ∈ A_k} max_{j ∈ A_l} S_ij + λ Σ_{i ∈ A_l} max_{j ∈ A_k} S_ij

    Args:
        sets: The embeddings grouped by class.
        lam: λ, the weight of the second sum.

    Returns:
        A scalar, reduced over the class pairs (k, l).
    """
    coverage = sets.member.T @ sets.nearest  # (K, K): the first sum, for each k and l
    total = ((coverage + lam * coverage.T) * sets.pairs).sum()
    summand_count = ((sets.sizes[:, None] + sets.sizes) * sets.pairs).sum()
    return sets.reduce(total, summand_count)
