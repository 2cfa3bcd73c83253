"""Additional embeddings for a loss, since one process's small batch contains few classes.

Neither source of embeddings is in the SMILe paper.

Shapes: a batch has N embeddings of dimension D, and M ≥ N with the additional ones.
"""

import torch
from mmengine.dist import all_gather_object, get_rank, get_world_size
from torch import Tensor, nn

# Embeddings, their labels and their validity mask.
LabeledEmbeddings = tuple[Tensor, ...]


class EmbeddingBank(nn.Module):
    """A module that appends detached embeddings from other ranks and from earlier iterations.

    Args:
        embedding_dim: The embedding dimension D.
        gather: Append the current embeddings of the other ranks.
        per_class: The length of each class's queue. It receives one random embedding from each
            iteration that contains the class.
        num_classes: The number of foreground classes, required with `per_class`. Background has
            no queue.

    Attributes:
        kept: (num_classes, per_class, D) queues, newest first, with zeros in unfilled entries.

    Raises:
        ValueError: If `per_class` is set without `num_classes`.
    """

    def __init__(
        self, embedding_dim: int, gather: bool = False, per_class: int = 0, num_classes: int = 0
    ) -> None:
        super().__init__()
        if per_class and not num_classes:
            raise ValueError(
                f"comb_head.others has per_class={per_class} but no num_classes. "
                'Add num_classes="$task.num_classes".'
            )
        self.gather = gather
        self.kept: Tensor
        self.register_buffer("kept", torch.zeros(num_classes, per_class, embedding_dim))

    def forward(self, embeddings: Tensor, labels: Tensor, valid: Tensor) -> LabeledEmbeddings:
        """Append the additional embeddings, and update the queues.

        Args:
            embeddings: (N, D) unit vectors.
            labels: (N,) labels.
            valid: (N,) mask that is False on padding.

        Returns:
            (M, D) embeddings, (M,) labels and an (M,) mask, with the batch's entries first.
        """
        batches: list[LabeledEmbeddings] = [(embeddings, labels, valid)]
        if self.gather:
            batches = _gather_batches(embeddings, labels, valid)
        if self.kept.numel():
            classes = torch.arange(len(self.kept), device=labels.device)
            queued_embeddings = self.kept.flatten(0, 1).clone()
            self._update_queues(classes, *_concatenate_batches(batches))
            queued_labels = classes.repeat_interleave(self.kept.shape[1])
            batches.append((queued_embeddings, queued_labels, queued_embeddings.any(dim=1)))
        return _concatenate_batches(batches)

    @torch.no_grad()
    def _update_queues(
        self, classes: Tensor, embeddings: Tensor, labels: Tensor, valid: Tensor
    ) -> None:
        is_member = (labels == classes[:, None]) & valid
        priorities = is_member * (1 + torch.rand_like(is_member, dtype=torch.float))
        sampled_indices = priorities.argmax(dim=1)
        queues = torch.cat([embeddings[sampled_indices, None], self.kept[:, :-1]], dim=1)
        self.kept.copy_(queues.where(is_member.any(dim=1)[:, None, None], self.kept))


def _gather_batches(embeddings: Tensor, labels: Tensor, valid: Tensor) -> list[LabeledEmbeddings]:
    """Return the batch of every rank. This rank's is first, and only it has a gradient."""
    # Gathered as host objects, because N differs between ranks.
    gathered = all_gather_object([tensor.detach().cpu() for tensor in (embeddings, labels, valid)])
    # Each rank differentiates one shared loss with respect to its embeddings, and DDP averages
    # the gradients. This term is 0, and multiplies the gradient by the world size to compensate.
    gradient_correction = (get_world_size() - 1) * (embeddings - embeddings.detach())
    batches: list[LabeledEmbeddings] = [(embeddings + gradient_correction, labels, valid)]
    for rank, batch in enumerate(gathered):
        if rank != get_rank():
            batches.append(tuple(tensor.to(labels.device) for tensor in batch))
    return batches


def _concatenate_batches(batches: list[LabeledEmbeddings]) -> LabeledEmbeddings:
    return tuple(torch.cat(tensors) for tensors in zip(*batches, strict=True))
