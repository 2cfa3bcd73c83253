"""The portable kernel of `roi_align`: a sparse matrix times a flattened feature map.

torchvision's kernel interpolates each sample point again for each channel. The weights are the same
for all channels, and are a product of one for y and one for x, so they are computed once here.

R RoIs of P×P bins on a channels-last (B, h, w, C) map. A bin reads T cells along an axis.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from mmsmile.utils.precision import upcast_tensor


def pool_level(level: Tensor, rois: Tensor, size: int, sample_count: int) -> Tensor:
    """Pool RoIs from one pyramid level.

    Args:
        level: A (B, h, w, C) feature map.
        rois: (R, 5) RoIs of image index, x1, y1, x2, y2, in cells. R must be positive.
        size: P, the number of bins along each axis.
        sample_count: Sampling points per bin along each axis. 0 uses one per cell of the bin.

    Returns:
        (R, P, P, C) features in at least float32.
    """
    flat_level = upcast_tensor(level).flatten(0, 2)
    cell_indices, weights, offsets = _build_sparse_matrix(
        rois.to(flat_level.dtype), level, size, sample_count
    )
    pooled = F.embedding_bag(
        cell_indices, flat_level, offsets, mode="sum", per_sample_weights=weights
    )
    return pooled.view(-1, size, size, level.shape[3])


def scatter_gradient(gradient: Tensor, level: Tensor, rois: Tensor, sample_count: int) -> Tensor:
    """Apply the transpose of `pool_level`.

    Args:
        gradient: The (R, P, P, C) gradient of the pooled features.
        level: The (B, h, w, C) feature map, of which only the shape is read.
        rois: The (R, 5) RoIs of the forward pass.
        sample_count: The `sample_count` of the forward pass.

    Returns:
        The (B, h, w, C) gradient of `level`.
    """
    size = gradient.shape[1]
    cell_indices, weights, offsets = _build_sparse_matrix(
        rois.to(gradient.dtype), level, size, sample_count
    )
    bin_indices = torch.repeat_interleave(
        offsets.diff(append=offsets.new_tensor([len(cell_indices)]))
    )
    order = cell_indices.argsort(stable=True)
    counts = cell_indices.bincount(minlength=level.shape[:3].numel())
    return F.embedding_bag(
        bin_indices[order],
        gradient.flatten(0, 2),
        counts.cumsum(dim=0) - counts,
        mode="sum",
        per_sample_weights=weights[order],
    ).view(level.shape)


def _build_sparse_matrix(
    rois: Tensor, level: Tensor, size: int, sample_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the CSR column indices, values and (R·P·P,) row offsets, with a row per bin."""
    height, width = level.shape[1:3]
    x1, y1, x2, y2 = rois[:, 1:].T - 0.5
    top, row_counts, y_weights = _compute_axis_weights(y1, y2, size, sample_count, height)
    left, column_counts, x_weights = _compute_axis_weights(x1, x2, size, sample_count, width)

    # The cells of a bin are runs of horizontal neighbors. List the runs, then the cells.
    bin_indices, y_offsets, _ = _enumerate_ragged(
        row_counts.repeat_interleave(size, dim=1).flatten()
    )
    roi_indices = bin_indices // size**2
    y_bins = bin_indices // size
    x_bins = roi_indices * size + bin_indices % size
    starts = (rois[:, 0].long()[roi_indices] * height + top.flatten()[y_bins] + y_offsets) * width
    run_indices, x_offsets, run_offsets = _enumerate_ragged(column_counts.flatten()[x_bins])
    cell_indices = (starts + left.flatten()[x_bins])[run_indices] + x_offsets
    weights = y_weights.flatten(0, 1)[y_bins, y_offsets][run_indices]
    weights *= x_weights.flatten()[(x_bins * x_weights.shape[2])[run_indices] + x_offsets]
    return cell_indices, weights, run_offsets[y_offsets == 0]


def _compute_axis_weights(
    start: Tensor, end: Tensor, bin_count: int, sample_count: int, cell_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each bin's (R, P) first cell, (R, P) number of cells, and their (R, P, T) weights."""
    bin_size = ((end - start) / bin_count)[:, None, None]
    point_count = torch.full_like(bin_size, sample_count) if sample_count > 0 else bin_size.ceil()
    point_indices = torch.arange(max(int(point_count.max()), 1), device=start.device)
    edges = start[:, None, None] + torch.arange(bin_count, device=start.device)[:, None] * bin_size
    clamped_indices = point_indices.minimum((point_count - 1).clamp(min=0))
    points = edges + (clamped_indices + 0.5) * bin_size / point_count.clamp(min=1)
    is_valid = (point_indices < point_count) & (points >= -1) & (points <= cell_count)
    scale = is_valid / point_count.clamp(min=1)
    points = points.clamp(0, cell_count - 1)
    lower_cells = points.long()
    upper_cells = points.ceil().long()
    fraction = points.frac()
    first_cells = lower_cells[..., :1]
    lengths = upper_cells[..., -1] - first_cells[..., 0] + 1
    weights = scale.new_zeros(*lengths.shape, int(lengths.max()))
    weights.scatter_add_(2, lower_cells - first_cells, scale * (1 - fraction))
    weights.scatter_add_(2, upper_cells - first_cells, scale * fraction)
    return first_cells[..., 0], lengths, weights


def _enumerate_ragged(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Index the items of concatenated lists whose lengths are `counts`.

    Returns:
        Each item's list index, each item's index within its list, and each list's offset.
    """
    list_indices = torch.repeat_interleave(counts)
    starts = counts.cumsum(dim=0) - counts
    item_indices = torch.arange(len(list_indices), device=counts.device) - starts[list_indices]
    return list_indices, item_indices, starts
