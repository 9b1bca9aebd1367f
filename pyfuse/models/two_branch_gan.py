"""The generator and discriminator of "Two-Branch Feature Interaction Fusion Method Based on GAN"."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.models.checkpoint import record_random_weights
from pyfuse.models.registry import register_model
from pyfuse.models.spec import MAX_WIDTH, ModelSpec, check_count, check_sources, has_added_layers
from pyfuse.nn import Conv3x3, ConvNorm
from pyfuse.nn.conv import unit_tanh
from pyfuse.ops.checks import check_map


@register_model(name="two-branch-gan")
class TwoBranchGenerator(nn.Module):
    """The generator of "Two-Branch Feature Interaction Fusion Method Based on Generative Adversarial Network",
    Electronics 12(16), 3442, 2023. With L a `ConvNorm` layer, `width` channels wide and new each time:

        a, b = L(ir), L(vi)
        a, b = L(a), L(a + b)      three times, so that the infrared branch feeds the visible one
        fused = tanh(conv3x3(L(L(L(a + b))))) / 2 + 1 / 2

    It fuses luma; `channels=3` takes and returns RGB, as the paper does. In the paper's ablations,
    `interaction=False` cuts the links between the branches, and `two_branches=False` passes the stacked
    sources through one. A new one has random weights; `load_model("two-branch-gan")` gives a trained one.

    >>> import torch
    >>> from pyfuse.models import TwoBranchGenerator
    >>> fused = TwoBranchGenerator(width=8, channels=3)(torch.rand(2, 1, 12, 16), torch.rand(2, 3, 12, 16))
    >>> tuple(fused.shape), bool(0 < fused.min() < fused.max() < 1)
    ((2, 3, 12, 16), True)
    """

    def __init__(self, width: int = 32, channels: int = 1, two_branches: bool = True, interaction: bool = True) -> None:
        super().__init__()
        check_count("width", width, MAX_WIDTH)
        if channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, not {channels!r}")
        self.width, self.channels, self.interaction = width, channels, interaction
        # The head comes first: a checkpoint's optimiser state follows the order of the parameters.
        self.head = Conv3x3(width, channels)

        def layers(in_channels: int, count: int) -> nn.Sequential:
            return nn.Sequential(*(ConvNorm(width if index else in_channels, width) for index in range(count)))

        self.ir_branch = layers(1, 4) if two_branches else None
        self.vi_branch = layers(channels if two_branches else channels + 1, 4)
        self.decoder = layers(width, 3)
        record_random_weights(self)

    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        """Fuses (N, 1, H, W) infrared and (N, channels, H, W) visible images on 0-1 into the shape of `vi`."""
        check_sources(ir, vi, self.channels)
        x, skip = self._encode(ir, vi)
        for layer in self.decoder:
            x, skip = layer(x, skip), None
        return unit_tanh(self.head(x))

    @property
    def fusion_spec(self) -> ModelSpec:
        """Its channels, its memory, and a halo of one pixel for each layer in a path."""
        added = has_added_layers(self, {"head", "ir_branch", "vi_branch", "decoder"})
        halo = None if added else len(self.vi_branch) + len(self.decoder) + 1
        return ModelSpec(self.channels, halo, 1, 4 * self.width + 4 * self.channels)

    def _encode(self, ir: Tensor, vi: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.ir_branch is None:
            return self.vi_branch(torch.cat([ir, vi], 1)), None
        for index, (ir_layer, vi_layer) in enumerate(zip(self.ir_branch, self.vi_branch, strict=True)):
            vi = vi_layer(vi, ir if index and self.interaction else None)
            ir = ir_layer(ir)
        return vi, ir


class Discriminator(nn.Module):
    """The discriminator of the same paper as `TwoBranchGenerator`, which gives each image one score.

        x = relu(norm(conv(x))) + avg_pool(x)      three 3x3 layers and a 5x5, of stride 2; the first has no skip
        score = mean(conv8x8(x))

    It is built for 136x136 pixels, needs sides of `smallest_side`, and averages over larger images. Pass infrared,
    visible and fused images in one batch: batch norm hides the difference between batches.

    >>> import torch
    >>> from pyfuse.models import Discriminator
    >>> scores = Discriminator(width=4)(torch.rand(1, 1, 136, 136).repeat(2, 1, 1, 1))
    >>> tuple(scores.shape), torch.allclose(scores[0], scores[1], atol=1e-5)
    ((2,), True)
    """

    smallest_side = 129

    def __init__(self, width: int = 32, channels: int = 1) -> None:
        super().__init__()
        check_count("width", width, MAX_WIDTH)
        self.channels = channels
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, width, size, stride=2, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for inputs, size in ((channels, 3), (width, 3), (width, 3), (width, 5))
        )
        self.score = nn.Conv2d(width, 1, 8)

    def forward(self, images: Tensor) -> Tensor:
        """(N, channels, H, W) images on 0-1 to (N,) scores."""
        check_map("images", images, self.smallest_side)
        if images.shape[1] != self.channels:
            raise InputError(f"the discriminator takes {self.channels} channels, not {images.shape[1]}")
        x = images
        for index, layer in enumerate(self.layers):
            y = layer(x)
            # A window of 2 or 3 at stride 2 gives the size of a 3x3 or 5x5 layer's output.
            x = y + F.avg_pool2d(x, 2 if index < 3 else 3, 2, ceil_mode=index < 3) if index else y
        return self.score(x).mean((1, 2, 3))
