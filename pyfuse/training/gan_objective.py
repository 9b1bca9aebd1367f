"""The two-branch GAN's objectives: eqs. 1 and 5, taken in turn as in Algorithm 1."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyfuse.losses import adversarial_loss, discriminator_loss
from pyfuse.models import Discriminator, FusionModel
from pyfuse.training.batch import Batch
from pyfuse.training.objective import Objective
from pyfuse.training.terms import Terms, image_terms
from pyfuse.transfer import upload

LABEL_RANGES = ((0.6, 1.1), (0.7, 1.2), (0.0, 0.3))  # d1 for infrared, d2 for visible, d3 for fused


class DiscriminatorObjective(Objective):
    def __init__(self, generator: FusionModel, visible_only: bool, repeats: int) -> None:
        super().__init__({"discriminator": 1.0}, repeats)
        self.discriminator = Discriminator(channels=generator.channels)
        self.visible_only = visible_only
        self._fuse = generator.__call__  # a method, so that the generator does not become a submodule

    def forward(self, batch: Batch, random: np.random.Generator) -> Terms:
        with torch.no_grad():
            fused = self._fuse(batch.ir, batch.vi)
        scores, (d1, d2, d3) = self._scores(fused, batch), _labels(fused, random)
        if self.visible_only:
            return {"discriminator": F.mse_loss(scores[0], d2) + F.mse_loss(scores[1], d3)}
        return {"discriminator": discriminator_loss(scores[0], scores[1], scores[2], d1, d2, d3)}

    def adversarial_term(self, fused: Tensor, batch: Batch, random: np.random.Generator) -> Tensor:
        d1, d2, _ = _labels(fused, random)
        return adversarial_loss(self._scores(fused, batch)[-1], d2 if self.visible_only else d1, d2)

    def _scores(self, fused: Tensor, batch: Batch) -> Tensor:
        """One row for each kind of image, fused last. In separate batches, batch norm would hide their difference."""
        kinds = [batch.vi, fused] if self.visible_only else [batch.ir.expand_as(fused), batch.vi, fused]
        return self.discriminator(torch.cat(kinds)).float().view(len(kinds), -1)


class GeneratorObjective(Objective):
    def __init__(self, model: FusionModel, weights: dict[str, float], rival: DiscriminatorObjective | None) -> None:
        super().__init__(weights)
        self.model = model
        self._adversarial_term = rival.adversarial_term if rival else None

    def forward(self, batch: Batch, random: np.random.Generator) -> Terms:
        fused = self.model(batch.ir, batch.vi)
        terms = image_terms(self.weights, fused, batch)
        if self._adversarial_term:
            terms["adversarial"] = self._adversarial_term(fused, batch, random)
        return terms


def _labels(images: Tensor, random: np.random.Generator) -> Tensor:
    """(3, N): d1, d2 and d3 for each image."""
    labels = np.stack([random.uniform(low, high, len(images)) for low, high in LABEL_RANGES])
    return upload(torch.from_numpy(labels).float(), images.device)
