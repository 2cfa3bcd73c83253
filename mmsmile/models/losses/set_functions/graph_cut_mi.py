"""Graph cut mutual information."""

from torch import Tensor

from mmsmile.models.losses.set_functions import ClassSets, inter, supports_padding


@inter
@supports_padding
def gcmi(sets: ClassSets, lam: float) -> Tensor:
    """Compute the graph cut mutual information.

    I(A_k, A_l) = 2λ Σ_{i ∈ A_k, j ∈ A_l} S_ij

    Args:
        sets: The embeddings grouped by class.
        lam: λ, which scales the result.

    Returns:
        A scalar, reduced over the class pairs (k, l).
    """
    total = 2 * lam * (sets.totals * sets.pairs).sum()
    summand_count = (sets.sizes[:, None] * sets.sizes * sets.pairs).sum()
    return sets.reduce(total, summand_count)
