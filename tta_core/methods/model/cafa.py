from typing import Literal

import torch
from torch import Tensor

from tta_core.method import Card, Method
from tta_core.network import norm_affine
from tta_core.options import option
from tta_core.parts.losses import masked_mean
from tta_core.parts.source import class_means, labelled_features

MOST_VALUES = 2**26  # in all the classes' covariances together


class CAFA(Method):
    """Move each feature towards its class's Gaussian and away from the rest (Jung et al., 2023).

    With D the squared Mahalanobis distance to each source class, the loss is the mean of
    ln(D of the predicted class / Σ D). The norm layers learn.

    Reconstructed: the loss and the optimiser's settings could not be checked against the paper or
    any code. Departures: few images a class give a singular covariance, so `shrinkage` of each is
    the mean variance on the diagonal; all classes share one covariance where their own would take
    over 256 MB; and a class without source images takes no part.
    """

    card = Card(
        name="cafa",
        title="CAFA",
        ref=141,
        leaf="feature alignment",
        needs=("norm", "features", "source", "labels"),
        verified="reconstructed",
    )
    optimizer: Literal["adam", "sgd"] | None = "adam"
    shrinkage: float = option(0.1, search=(0.01, 0.9), within=(1e-4, 1))

    def setup(self) -> None:
        names = ["class_means", "class_counts", "whitening"]
        self.means, counts, self.whitening = self.state.all_fixed(names, self.fit_gaussians)
        self.known = counts > 0
        self.learn(norm_affine(self.net))

    def step(self, x: Tensor) -> Tensor:
        features, logits = self.net.features_and_logits(x)
        distances, labels = self.distances(features) + 1e-6, logits.argmax(-1)
        ratios = distances.gather(1, labels[:, None])[:, 0] / (distances * self.known).sum(1)
        keep = self.known[labels]
        self.descend(masked_mean(ratios.log(), keep), when=keep.any())
        return logits

    def distances(self, features: Tensor) -> Tensor:
        """(images, classes). `whitening` is one matrix for all classes, or one for each."""
        if self.whitening.ndim == 3:
            return ((features - self.means[:, None]) @ self.whitening).square().sum(2).T
        z, centres = features @ self.whitening, self.means @ self.whitening
        return (
            z.square().sum(1, keepdim=True) - 2 * z @ centres.T + centres.square().sum(1)
        ).relu()

    def fit_gaussians(self) -> list[Tensor]:
        features, labels = labelled_features(self.net, self.labelled_source)
        means, counts = class_means(features, labels, self.classes)
        centred, width = features - means[labels], features.shape[1]
        if self.classes * width**2 <= MOST_VALUES:
            members = (centred * (labels == label)[:, None] for label in range(self.classes))
            covariance = torch.stack([rows.T @ rows for rows in members])
            covariance /= counts.clamp(min=1)[:, None, None]
        else:
            covariance = centred.T @ centred / len(centred)
        # With one image a class there is no spread within classes, and that between them stands in.
        spread = (
            centred.square().mean().maximum(1e-3 * features.var(0, correction=0).mean()) + 1e-12
        )
        identity = torch.eye(width, dtype=features.dtype, device=features.device)
        factor = torch.linalg.cholesky(covariance.lerp(spread * identity, self.shrinkage))
        return [means, counts, torch.linalg.solve_triangular(factor, identity, upper=False).mT]
