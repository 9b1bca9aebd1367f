"""What each optimiser minimises: the fusion model's terms and, for a GAN, the discriminator's.

An objective is a module whose submodules are the networks that it trains. `forward(batch, seed)` gives its terms,
unweighted, and a step makes `repeats` updates of it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.devices import upload
from pyfuse.errors import InputError
from pyfuse.losses import adversarial_loss, discriminator_loss, reconstruction_loss, triplet_loss
from pyfuse.metrics.perceptual import SMALLEST_VIF_SIDE
from pyfuse.models import BCMFIFuse, Discriminator, spec_of, split_output
from pyfuse.nn import FR
from pyfuse.ops.ssim import WINDOW
from pyfuse.training.augment import Batch
from pyfuse.training.config import Config
from pyfuse.training.terms import IMAGE_TERMS, MODEL_TERMS, Terms, image_terms

Loss = Callable[..., Tensor | Terms]

_LABEL_RANGES = ((0.6, 1.1), (0.7, 1.2), (0.0, 0.3))  # d1 for infrared, d2 for visible, d3 for fused
_SMALLEST_SIDES = {"adversarial": Discriminator.smallest_side, "vif": SMALLEST_VIF_SIDE, "ssim": WINDOW, "contrast": 3}
_LOG_COLUMNS = ("step", "loss", "gradient_norm", "learning_rate", "seconds")


class DiscriminatorObjective(nn.Module):
    """The two-branch GAN's eq. 5, which alternates with the generator's eq. 1 as in its Algorithm 1."""

    def __init__(self, generator: nn.Module, config: Config) -> None:
        super().__init__()
        self.discriminator = Discriminator(channels=spec_of(generator).channels)
        self.visible_only, self.repeats = config.discriminator == "visible", config.discriminator_steps
        self._fuse = generator.__call__  # a method, so that the generator does not become a submodule

    def forward(self, batch: Batch, seed: tuple[int, ...]) -> Terms:
        with torch.no_grad():
            fused, _ = split_output(self._fuse(batch.ir, batch.vi))
        scores, (d1, d2, d3) = self._scores(fused, batch), random_labels(fused, seed)
        if self.visible_only:
            return {"discriminator": F.mse_loss(scores[0], d2) + F.mse_loss(scores[1], d3)}
        return {"discriminator": discriminator_loss(scores[0], scores[1], scores[2], d1, d2, d3)}

    def adversarial_term(self, fused: Tensor, batch: Batch, seed: tuple[int, ...]) -> Tensor:
        d1, d2, _ = random_labels(fused, seed)
        return adversarial_loss(self._scores(fused, batch)[-1], d2 if self.visible_only else d1, d2)

    def _scores(self, fused: Tensor, batch: Batch) -> Tensor:
        """One row for each kind of image, fused last. In separate batches, batch norm would hide their difference."""
        kinds = [batch.vi, fused] if self.visible_only else [batch.ir.expand_as(fused), batch.vi, fused]
        return self.discriminator(torch.cat(kinds)).float().view(len(kinds), -1)


def random_labels(images: Tensor, seed: tuple[int, ...]) -> Tensor:
    """The GAN's labels d1, d2 and d3 for each image, (3, N)."""
    random = np.random.default_rng(seed)
    labels = np.stack([random.uniform(low, high, len(images)) for low, high in _LABEL_RANGES])
    return upload(torch.from_numpy(labels).float(), images.device)


class FusionObjective(nn.Module):
    """A user's loss and the weighted image terms, with BCMFIFuse's eq. 10 or the GAN's adversarial term.

    The FR heads live here, so that saved models do not carry them.
    """

    repeats = 1

    def __init__(self, model: Any, loss: Loss | None, config: Config, rival: DiscriminatorObjective | None) -> None:
        super().__init__()
        self.model, self.loss, self.weights = model, loss, config.weights
        self._features = loss and _features_parameter(loss)
        self._adversarial_term = rival.adversarial_term if rival else None
        # Beside a user's loss, these names would mean terms of that loss.
        inner = [name for name in MODEL_TERMS["bcmfifuse"] if name in self.weights and loss is None]
        if inner and not isinstance(model, BCMFIFuse):
            raise InputError(f"the {inner[0]} term needs BCMFIFuse, not a {type(model).__name__}", remedy="weight it 0")
        self.heads = nn.ModuleList(FR(model.width) for _ in range(2) if "reconstruction" in inner)

    def forward(self, batch: Batch, seed: tuple[int, ...]) -> Terms:
        if self.loss:
            return self.score(batch)[1]
        terms = {}
        if "peaks" in self.weights:  # through the weights on global maxima, one stuck pixel can move the whole picture
            norms = (x.norm() for name, x in self.model.named_parameters() if name.endswith("peak.weight"))
            terms["peaks"] = sum(norms, batch.ir.new_zeros(()))
        if self.heads or "triplet" in self.weights:
            fused, decoded, stages = self.model.trace(batch.ir, batch.vi)
            terms |= image_terms(self.weights, fused, batch)
            if "triplet" in self.weights:
                terms["triplet"] = triplet_loss(stages)
            if self.heads:
                rebuilt_ir, rebuilt_vi = (head(decoded).float() for head in self.heads)
                terms["reconstruction"] = reconstruction_loss(rebuilt_ir, rebuilt_vi, batch.ir, batch.vi)
        else:
            fused, scores = self.score(batch)
            terms |= scores
        if self._adversarial_term:
            terms["adversarial"] = self._adversarial_term(fused, batch, seed)
        return {name: terms[name] for name in self.weights}

    def score(self, batch: Batch) -> tuple[Tensor, Terms]:
        """The fused images, and the terms that validation reports."""
        fused, features = split_output(self.model(batch.ir, batch.vi))
        if fused.shape != batch.vi.shape:
            cause = f"the model returned {tuple(fused.shape)} for visible images of {tuple(batch.vi.shape)}"
            raise InputError(cause, remedy="they must agree, and fusion_spec = ModelSpec(channels=3) asks for RGB")
        if not self.loss:
            return fused, image_terms(self.weights, fused, batch)
        wanted = self._features
        if wanted and not features and wanted.default is wanted.empty:
            raise InputError(f"the loss takes {wanted.name}, but the model returns only its picture")
        extra = {wanted.name: features} if wanted and features else {}
        terms = _checked_terms(self.loss(fused.float(), batch.ir, batch.vi, **extra))
        others = [name for name in self.weights if name not in terms]
        if unknown := [name for name in others if name not in IMAGE_TERMS]:
            raise InputError(f"unknown loss term {unknown[0]!r}; choose from {', '.join(terms | IMAGE_TERMS)}")
        return fused, terms | image_terms(filter(self.weights.get, others), fused, batch)


def _features_parameter(loss: Loss) -> inspect.Parameter | None:
    """A fourth parameter with a default is an option, like `detail_loss`'s `signed`, unless it is called features."""
    parameters = list(inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).parameters.values())
    named = [p for p in parameters[3:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return next((p for p in named if p.name == "features" or p.default is p.empty), None)


def _checked_terms(result: Any) -> Terms:
    terms = result if isinstance(result, dict) and result else {"custom": result}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            got = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
            raise InputError(f"a loss must return a tensor of one number or a dict of those, but {name} has {got}")
        if name in _LOG_COLUMNS or not isinstance(name, str):
            raise InputError(f"a term cannot be called {name!r}", remedy="the terms are summed, so leave out any total")
    return {name: term.float().reshape(()) for name, term in terms.items()}


def objectives_for(model: nn.Module, loss: Loss | None, config: Config) -> list[Any]:
    """In the order of their updates within a step. The model's own comes last. New networks draw from torch's seed."""
    rival = DiscriminatorObjective(model, config) if loss is None and "adversarial" in config.weights else None
    objective = FusionObjective(model, loss, config, rival)
    return [rival, objective] if rival else [objective]


def check_side(side: int, config: Config) -> None:
    """Raises InputError if a loss term cannot take images whose shorter side is `side`."""
    for name, least in _SMALLEST_SIDES.items():
        if config.weights.get(name) and side < least:
            raise InputError(f"the {name} term needs a crop of {least} pixels or more, not {side}; or weight it 0")
