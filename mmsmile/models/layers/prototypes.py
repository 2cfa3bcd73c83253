"""Class prototypes in a whitened token space, estimated from running sums during training.

Shapes: N feature vectors of dimension D, and C foreground classes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class WhitenedPrototypes(nn.Module):
    """The mean feature vector of each class, compared by cosine similarity after whitening.

    Whitening scales down the directions in which the training images' tokens vary most, such as
    style and position. The module has no parameters, so a single box cannot overfit it.

    Args:
        num_classes: C.
        channels: D.
        shrinkage: The multiple of the mean token variance that is added to the diagonal of the
            covariance. Larger values whiten less.
    """

    token_count: Tensor
    token_mean: Tensor
    token_scatter: Tensor
    whitening: Tensor
    class_sums: Tensor

    def __init__(self, num_classes: int, channels: int, shrinkage: float) -> None:
        super().__init__()
        self.shrinkage = shrinkage
        self.register_buffer("token_count", torch.zeros(()))
        self.register_buffer("token_mean", torch.zeros(channels))
        self.register_buffer("token_scatter", torch.zeros(channels, channels))
        self.register_buffer("whitening", torch.eye(channels))
        # The sum of the features of each class and, in the last column, their number.
        self.register_buffer("class_sums", torch.zeros(num_classes, channels + 1))

    @torch.no_grad()
    def update_whitening(self, tokens: Tensor) -> None:
        """Add tokens to the running mean and covariance, and recompute the whitening matrix.

        Args:
            tokens: (N, D) tokens of training images, with N at least 1.
        """
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.float()
            self.token_count += len(tokens)
            previous_residuals = tokens - self.token_mean
            self.token_mean += previous_residuals.sum(dim=0) / self.token_count
            self.token_scatter += previous_residuals.T @ (tokens - self.token_mean)
            covariance = self.token_scatter / self.token_count
            identity = torch.eye(len(covariance), device=tokens.device)
            ridge = self.shrinkage * covariance.diagonal().mean().clamp(min=1e-6)
            # Unlike eigenvectors, the Cholesky factor changes continuously with the covariance, so
            # a layer that is trained on the whitened features stays valid.
            factor = torch.linalg.cholesky_ex(covariance + ridge * identity).L
            self.whitening.copy_(torch.linalg.solve_triangular(factor, identity, upper=False))

    @torch.no_grad()
    def update_classes(self, features: Tensor, labels: Tensor) -> None:
        """Add the features of ground-truth boxes to the sums of their classes.

        Args:
            features: (N, D) mean tokens of the boxes.
            labels: (N,) labels. Rows with the label −1 are skipped.
        """
        with torch.autocast(features.device.type, enabled=False):
            is_member = torch.arange(len(self.class_sums), device=labels.device)[:, None] == labels
            self.class_sums += is_member.float() @ F.pad(features.float(), (0, 1), value=1)

    def whiten_features(self, features: Tensor) -> Tensor:
        """Center, whiten and normalize features.

        Args:
            features: (..., D) tokens or means of tokens.

        Returns:
            (..., D) float32 unit vectors.
        """
        with torch.autocast(features.device.type, enabled=False):
            centered = features.float() - self.token_mean
            return F.normalize(F.linear(centered, self.whitening), dim=-1)

    def forward(self, features: Tensor) -> Tensor:
        """Compare features with the prototypes.

        Args:
            features: (..., D) tokens or means of tokens.

        Returns:
            (..., C) float32 cosine similarities, which are 0 for a class without any box so far.
        """
        with torch.autocast(features.device.type, enabled=False):
            counts = self.class_sums[:, -1:]
            prototypes = self.whiten_features(self.class_sums[:, :-1] / counts.clamp(min=1))
            return F.linear(self.whiten_features(features), prototypes * (counts > 0))
