"""What each optimiser minimises: the fusion model's terms and, for a GAN, the discriminator's.

An objective is a module whose submodules are the networks that it trains. `forward(batch, seed)` gives its terms,
unweighted, and a step makes `repeats` updates of it.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.devices import torch_defaults, upload
from pyfuse.errors import InputError
from pyfuse.inference.forward import forward
from pyfuse.losses import adversarial_loss, discriminator_loss, reconstruction_loss, triplet_loss
from pyfuse.metrics.perceptual import SMALLEST_VIF_SIDE
from pyfuse.models import BCMFIFuse, Discriminator, TwoBranchGenerator, spec_of, split_output
from pyfuse.models.spec import INFRARED_WORDS, VISIBLE_WORDS
from pyfuse.nn import FR
from pyfuse.ops.ssim import WINDOW
from pyfuse.torch_private import unwrap
from pyfuse.training.augment import Batch
from pyfuse.training.config import Config
from pyfuse.training.terms import IMAGE_TERMS, MODEL_TERMS, Terms, image_terms

Loss = Callable[..., Tensor | Terms]

_LABEL_RANGES = ((0.6, 1.1), (0.7, 1.2), (0.0, 0.3))  # d1 for infrared, d2 for visible, d3 for fused
_SMALLEST_SIDES = {"adversarial": Discriminator.smallest_side, "vif": SMALLEST_VIF_SIDE, "ssim": WINDOW, "contrast": 3}
_LOG_COLUMNS = ("step", "loss", "gradient_norm", "learning_rate", "seconds")
_TOTAL = re.compile(r"loss|(loss\W?_?)?(total|sum|all|overall)(\W?_?loss)?", re.I)
_ROLES = (  # the words in a parameter's name that show which image it wants
    {"fused", "fusion", "fuse", "f", "generate", "generated", "output", "out", "pred", "prediction", "result"},
    INFRARED_WORDS,
    VISIBLE_WORDS,
)


class DiscriminatorObjective(nn.Module):
    """The two-branch GAN's eq. 5, which alternates with the generator's eq. 1 as in its Algorithm 1."""

    def __init__(self, generator: nn.Module, config: Config) -> None:
        super().__init__()
        self.discriminator = Discriminator(channels=spec_of(generator).channels)
        self.visible_only, self.repeats = config.discriminator == "visible", config.discriminator_steps
        self._generator = (generator,)  # in a tuple, so that it does not become a submodule

    def forward(self, batch: Batch, seed: tuple[int, ...]) -> Terms:
        with torch.no_grad():
            (generator,) = self._generator
            fused, _ = split_output(generator(*_inputs(generator, batch)))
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

    def __init__(
        self, model: Any, loss: Loss | None, config: Config, discriminator: DiscriminatorObjective | None
    ) -> None:
        super().__init__()
        self.model, self.loss, self.weights = model, loss, config.weights
        self._features = None if loss is None else _check_loss(loss)
        self._adversarial_term = discriminator.adversarial_term if discriminator else None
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
            fused, decoded, stages = self.model.trace(*_inputs(self.model, batch))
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

    def fuse(self, batch: Batch) -> tuple[Tensor, tuple[Any, ...]]:
        """The fused images and the model's features. Validation's whole pictures run on tiles if memory needs it."""
        inputs = _inputs(self.model, batch)
        if not self.training and not self._features and (spec := spec_of(self.model)).halo is not None:
            return forward(self.model, spec, *inputs, None, False), ()
        fused, features = split_output(self.model(*inputs))
        if fused.shape != batch.vi.shape:
            cause = f"the model returned {tuple(fused.shape)} for visible images of {tuple(batch.vi.shape)}"
            raise InputError(cause, remedy="they must agree, and fusion_spec = ModelSpec(channels=3) asks for RGB")
        return (fused if inputs[0].dtype == batch.ir.dtype else fused.float()), features

    def score(self, batch: Batch) -> tuple[Tensor, Terms]:
        """The fused images, and the terms that validation reports."""
        fused, features = self.fuse(batch)
        if not self.loss:
            return fused, image_terms(self.weights, fused, batch)
        wanted = self._features
        if wanted and not features and wanted.default is wanted.empty:
            raise InputError(f"the loss takes {wanted.name}, but the model returns only its picture")
        extra = {wanted.name: _in_float32(features)} if wanted and features else {}
        # In half precision, a loss such as SSIM loses its variances to rounding. It too may write over its inputs.
        with torch.autocast(fused.device.type, enabled=False):
            images = fused.to(torch.float32, copy=True), batch.ir.clone(), batch.vi.clone()
            terms = _checked_terms(self.loss(*images, **extra))
        others = [name for name in self.weights if name not in terms]
        if unknown := [name for name in others if name not in IMAGE_TERMS]:
            raise InputError(f"unknown loss term {unknown[0]!r}; choose from {', '.join(terms | IMAGE_TERMS)}")
        return fused, terms | image_terms(filter(self.weights.get, others), fused, batch)


def mixed_precision(config: Config, device: torch.device) -> AbstractContextManager[Any]:
    precision = config.precision
    return nullcontext() if precision == "float32" else torch.autocast(device.type, getattr(torch, precision))


def _inputs(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """A user's model gets copies in its own type. It may write over them, as in `ir -= 0.5`, before the loss runs."""
    if type(model) in (BCMFIFuse, TwoBranchGenerator):
        return batch.ir, batch.vi
    dtypes = {x.dtype for x in model.parameters() if x.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else batch.ir.dtype
    return batch.ir.to(dtype, copy=True), batch.vi.to(dtype, copy=True)


def _in_float32(features: Any) -> Any:
    """Converts the half-precision tensors, also within lists, tuples and dicts."""
    if isinstance(features, Tensor):
        return features.float() if features.dtype in (torch.float16, torch.bfloat16) else features
    if isinstance(features, dict):
        return {name: _in_float32(x) for name, x in features.items()}
    if isinstance(features, list | tuple):
        return getattr(features, "_make", type(features))([_in_float32(x) for x in features])
    return features


def _check_loss(loss: Loss) -> inspect.Parameter | None:
    """Refuses a loss that cannot take `(fused, ir, vi)` in that order. Returns its parameter for features, if any.

    A fourth parameter with a default is an option, like `detail_loss`'s `signed`, unless it is called features.
    """
    try:
        signature = inspect.signature(unwrap(loss).forward if isinstance(loss, nn.Module) else loss)
    except ValueError:  # a builtin, or TorchScript's, has no signature
        return None
    named = [p for p in list(signature.parameters.values())[3:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    features = next((p for p in named if p.name == "features" or p.default is p.empty), None)
    try:
        names = signature.bind("fused", "ir", "vi", **({features.name: ()} if features else {})).arguments
        fits = True
        for name, expected in zip(names, _ROLES, strict=False):
            words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
            fits &= bool(words & expected) or not any(words & role for role in _ROLES)
    except TypeError:
        fits = False
    if not fits:
        found = ", ".join(signature.parameters)
        cause = f"a loss must take (fused, ir, vi) or (fused, ir, vi, features), not ({found})"
        raise InputError(cause, remedy="wrap it in a function that does")
    return features


def _checked_terms(result: Any) -> Terms:
    terms = result if isinstance(result, dict) and result else {"custom": result}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            got = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
            raise InputError(f"a loss must return a tensor of one number or a dict of those, but {name} has {got}")
        if not isinstance(name, str) or name in _LOG_COLUMNS or (len(terms) > 1 and _TOTAL.fullmatch(name)):
            raise InputError(f"a term cannot be called {name!r}", remedy="the terms are summed, so leave out any total")
    return {name: term.float().reshape(()) for name, term in terms.items()}


@torch_defaults()
def objectives_for(model: nn.Module, loss: Loss | None, config: Config) -> list[Any]:
    """In the order of their updates within a step. The model's own comes last. New networks draw from torch's seed."""
    discriminator = DiscriminatorObjective(model, config) if loss is None and "adversarial" in config.weights else None
    objective = FusionObjective(model, loss, config, discriminator)
    _check_state(objective)
    return [discriminator, objective] if discriminator else [objective]


def _check_state(objective: nn.Module) -> None:
    """Refuses now what would otherwise fail at the first update or the first checkpoint."""
    for name, x in objective.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(x):
            remedy = "call the module once before training, or give the layer its number of inputs"
            raise InputError("belongs to a lazy layer, and has no shape yet", subject=name, remedy=remedy)
        if not isinstance(x, Tensor):
            cause = f"is a {type(x).__name__}, but a checkpoint holds only tensors"
            raise InputError(cause, subject=name, remedy="let get_extra_state return a tensor")
        if x.layout != torch.strided or x.dtype == torch.complex128:
            remedy = "register it as a buffer with persistent=False"
            raise InputError("is sparse or complex128, which a checkpoint cannot hold", subject=name, remedy=remedy)


def check_side(side: int, config: Config) -> None:
    """Raises InputError if a loss term cannot take images whose shorter side is `side`."""
    for name, least in _SMALLEST_SIDES.items():
        if config.weights.get(name) and side < least:
            raise InputError(f"the {name} term needs a crop of {least} pixels or more, not {side}; or weight it 0")
