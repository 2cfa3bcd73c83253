"""Times SMILe's loss, forward and backward, with the configs' settings."""

import torch
from torch.nn import functional as F

from mmsmile.models import SMILeLoss
from speed_rows.clock import BenchmarkContext, get_peak_gb, measure_median_seconds

CLASS_COUNT = 20
NOVEL_LABELS = [15, 16, 17, 18, 19]
TEMPERATURE = 0.2


def compute_dense_loss(embeddings: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Compute the loss from the kernel of all RoIs, background included, with class masks."""
    normalized = F.normalize(embeddings)
    scaled = normalized @ normalized.T / TEMPERATURE
    foreground = labels < CLASS_COUNT
    members = {k: labels == k for k in labels[foreground].unique().tolist()}
    nearest = {
        k: TEMPERATURE * (scaled[:, mask].logsumexp(dim=1) - mask.sum().log())
        for k, mask in members.items()
    }
    intra = torch.cat([nearest[k][foreground & ~mask] for k, mask in members.items()])
    pairs = [(k, n) for k in members for n in members if n != k and n in NOVEL_LABELS]
    inter = torch.cat([nearest[a][members[b]] for pair in pairs for a, b in (pair, pair[::-1])])
    return (intra.mean() + inter.mean()) / 2


def compute_dense_product_loss(embeddings: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Compute the loss over all RoIs, with one matrix product for all classes."""
    normalized = F.normalize(embeddings)
    classes = torch.arange(CLASS_COUNT, device=labels.device)
    member = (labels[:, None] == classes).float()
    nearest = (
        TEMPERATURE
        * ((normalized @ (normalized / TEMPERATURE).T).exp() @ member / member.sum(0)).log()
    )
    pairs = ((classes[:, None] != classes) & (classes >= NOVEL_LABELS[0])).float()
    weights = (labels < CLASS_COUNT)[:, None] * (1 - member), member @ (pairs + pairs.T)
    return sum((nearest * weight).sum() / weight.sum() for weight in weights) / 2


def compute_smile_loss(embeddings: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    foreground = labels < CLASS_COUNT
    return _LOSS(embeddings[foreground], labels[foreground])


_LOSS = SMILeLoss(NOVEL_LABELS, temperature=TEMPERATURE, reduction="mean")


def time_smile_loss(context: BenchmarkContext, roi_count: int, by_product: bool = False) -> dict:
    torch.manual_seed(0)
    embeddings = torch.randn(roi_count, 128, device=context.device, requires_grad=True)
    labels = torch.randint(CLASS_COUNT, (roi_count,)).where(
        torch.arange(roi_count) % 4 == 0, CLASS_COUNT
    )
    dense = compute_dense_product_loss if by_product else compute_dense_loss
    labels = labels.to(context.device)
    loss = dense if context.is_baseline else compute_smile_loss
    before = get_peak_gb()
    seconds = measure_median_seconds(
        lambda: loss(embeddings, labels).backward(), 2**16 // roi_count
    )
    note = f"adds {get_peak_gb() - before:.2f} GB"
    return {"seconds": seconds, "value": loss(embeddings, labels).item(), "note": note}
