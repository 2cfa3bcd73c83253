"""A batch of embeddings grouped by class, with the matrices that set functions read.

Shapes: N embeddings of dimension D belong to K classes. A_k is the set of class k, and S_ij is the
similarity of embeddings i and j. A set function marked `supports_padding` also receives empty
classes and embeddings without a class.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from mmsmile.models.losses.kernels import compute_similarities, normalize_vectors

# At and above this temperature, exp(cos / τ) fits in float32 without subtracting the maximum.
MIN_UNSHIFTED_TEMPERATURE = 0.05


class ClassSets:
    """The input of a set function.

    Each property is computed on first access, and shared by the intra-class and inter-class terms.

    Args:
        embeddings: (N, D) vectors.
        membership: (N, K) one-hot labels, all False for an embedding without a class.
        is_novel: (K,) mask of the novel classes.
        kernel: The similarity kernel: "cosine", "euclidean" or "rbf".
        sigma: The bandwidth of the RBF kernel.
        temperature: τ of the soft maximum in `nearest`, or 0 for the exact maximum.
        mean: Whether `reduce` computes a mean instead of a sum.

    Attributes:
        member: (N, K) 1 where i is in A_k, else 0.
        sizes: (K,) number of embeddings in each set.
        pairs: (K, K) 1 at the ordered pairs (k, l) of the inter-class term: l is novel, l ≠ k, and
            neither set is empty.
    """

    def __init__(
        self,
        embeddings: Tensor,
        membership: Tensor,
        is_novel: Tensor,
        kernel: str,
        sigma: float,
        temperature: float,
        mean: bool,
    ) -> None:
        self.embeddings = embeddings
        self.kernel = kernel
        self.sigma = sigma
        self.temperature = temperature
        self.mean = mean
        self.member = membership.to(embeddings.dtype)
        self.sizes = self.member.sum(dim=0)
        self._is_present = self.sizes > 0
        is_off_diagonal = ~torch.eye(len(is_novel), dtype=torch.bool, device=is_novel.device)
        pairs = is_off_diagonal & self._is_present[:, None] & (self._is_present & is_novel)
        self.pairs = pairs.to(embeddings.dtype)

    @cached_property
    def index(self) -> Tensor:
        """(N,) class index of each embedding, from 0 to K − 1, or K if it has no class."""
        return F.pad(self.member, (0, 1), value=0.5).argmax(dim=1)

    @cached_property
    def outside(self) -> Tensor:
        """(N, K) 1 where i is in a class other than k and A_k is not empty, else 0."""
        return (self.member.sum(dim=1, keepdim=True) - self.member) * self._is_present

    @cached_property
    def similarity(self) -> Tensor:
        """(N, N) similarity matrix S."""
        return compute_similarities(self.embeddings, self.kernel, self.sigma)

    @cached_property
    def nearest(self) -> Tensor:
        """(N, K) maximum of S_ij over j in A_k, or 0 if A_k is empty.

        With a temperature τ, the maximum is replaced by τ · log mean exp(S_ij / τ).
        """
        if self.temperature == 0:
            return self._compute_class_maxima(self.similarity)[:-1].T
        if self.kernel == "cosine" and self.temperature >= MIN_UNSHIFTED_TEMPERATURE:
            normalized = normalize_vectors(self.embeddings)
            sums = (normalized @ (normalized / self.temperature).T).exp_() @ self.member
            return self._compute_log_mean(sums)
        # S is symmetric, so the reduction can run over rows, which are contiguous in memory.
        maxima = self._compute_class_maxima(self.similarity.detach())
        weights = ((self.similarity - maxima[self.index]) / self.temperature).exp()
        return maxima[:-1].T + self._compute_log_mean(weights.T @ self.member)

    @cached_property
    def totals(self) -> Tensor:
        """(K, K) sum of S_ij over i in A_k and j in A_l."""
        if self.kernel == "cosine":
            sums = self.member.T @ normalize_vectors(self.embeddings)
            return sums @ sums.T
        return self.member.T @ self.similarity @ self.member

    def reduce(self, total: Tensor, summand_count: Tensor) -> Tensor:
        """Apply the loss's `reduction` to a sum.

        Args:
            total: The scalar sum.
            summand_count: The number of summands in `total`.

        Returns:
            The sum or the mean. Without summands, both are 0.
        """
        return total / summand_count.clamp(min=1) if self.mean else total

    def _compute_log_mean(self, sums: Tensor) -> Tensor:
        """Convert (N, K) sums over each class to τ · log of the means, or 0 for an empty class."""
        return self.temperature * (sums / self.sizes.clamp(min=1) + ~self._is_present).log()

    def _compute_class_maxima(self, similarity: Tensor) -> Tensor:
        """Return (K + 1, N) maxima over each class's rows, the last over rows without a class."""
        class_indices = self.index[:, None].expand_as(similarity)
        maxima = similarity.new_full((len(self.sizes) + 1, len(similarity)), -torch.inf)
        maxima = maxima.scatter_reduce(0, class_indices, similarity, "amax")
        return maxima.nan_to_num(torch.nan, neginf=0)
