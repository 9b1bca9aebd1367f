"""SSIM and MS-SSIM, differentiable in both images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyfuse.ops.checks import check_alike
from pyfuse.ops.filters import widened
from pyfuse.ops.ssim import WINDOW, plane_ssim

SCALE_EXPONENTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
SMALLEST_MS_SSIM_SIDE = (WINDOW - 1) * 2 ** (len(SCALE_EXPONENTS) - 1) + 1


def ssim(x: Tensor, y: Tensor, data_range: float = 1.0) -> Tensor:
    """The mean structural similarity of two images: 1 for equal ones, so train on `1 - ssim(x, y)`.

        SSIM = (2 m_x m_y + C1) (2 s_xy + C2) / ((m_x^2 + m_y^2 + C1) (s_x^2 + s_y^2 + C2))
        C1 = (0.01 data_range)^2,  C2 = (0.03 data_range)^2

    The means m, variances s^2 and covariance s_xy are over 11x11 Gaussian windows of sigma 1.5. Nothing is padded, so
    each side needs 11 pixels. Wang, Bovik, Sheikh and Simoncelli, IEEE Transactions on Image Processing 13(4), 2004.

    `x` and `y` are (N, C, H, W) on 0 to `data_range`, and both get gradients. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import ssim
    >>> grey = torch.full((1, 1, 16, 16), 0.5)
    >>> round(ssim(grey, grey / 2).item(), 3)  # flat images differ only in brightness
    0.8
    """
    return plane_ssim(x, y, data_range).mean()


def ms_ssim(x: Tensor, y: Tensor, data_range: float = 1.0) -> Tensor:
    """The mean five-scale structural similarity of two images: 1 for equal ones.

        MS-SSIM = cs_1^0.0448 * cs_2^0.2856 * cs_3^0.3001 * cs_4^0.2363 * ssim_5^0.1333

    At each scale, cs is a plane's mean of the second factor of `ssim`, and a negative one counts as 0. A scale halves
    the last by averaging 2x2 blocks, repeating an odd last row or column. Nothing else is padded, so each side needs
    161 pixels. Wang, Simoncelli and Bovik, Asilomar Conference on Signals, Systems and Computers, 2003.

    `x` and `y` are (N, C, H, W) on 0 to `data_range`, and both get gradients. The result is a scalar.

    >>> import torch
    >>> from pyfuse.losses import ms_ssim
    >>> grey = torch.full((1, 1, 161, 161), 0.5)
    >>> round(ms_ssim(grey, grey / 2).item(), 2), round(0.8**0.1333, 2)  # brightness counts at the last scale only
    (0.97, 0.97)
    """
    check_alike(SMALLEST_MS_SSIM_SIDE, x=x, y=y)
    x, y = widened(x), widened(y)
    scales = []
    for _ in SCALE_EXPONENTS[:-1]:
        scales.append(plane_ssim(x, y, data_range, luminance=False))
        x, y = (F.avg_pool2d(image, 2, ceil_mode=True) for image in (x, y))
    return combine_scales([*scales, plane_ssim(x, y, data_range)]).mean()


def combine_scales(scales: list[Tensor]) -> Tensor:
    """The product of MS-SSIM's five factors, each to its power."""
    lost = [factor <= 0 for factor in scales]  # kept away from the power, whose gradient at 0 is infinite
    powers = [f.masked_fill(gone, 1) ** power for f, gone, power in zip(scales, lost, SCALE_EXPONENTS, strict=True)]
    return torch.stack(powers).prod(0) * ~torch.stack(lost).any(0)


class DataclassModule(nn.Module):
    """The base of a module whose options are the fields of a dataclass."""

    def __post_init__(self) -> None:
        super().__init__()


@dataclass(eq=False)
class SSIM(DataclassModule):
    """`ssim` as a module: the mean structural similarity of Wang et al. (2004), which is 1 for equal images.

        SSIM = (2 m_x m_y + C1) (2 s_xy + C2) / ((m_x^2 + m_y^2 + C1) (s_x^2 + s_y^2 + C2))

    Windows are 11x11 and Gaussian, without padding. It takes two (N, C, H, W) images on 0 to `data_range`, and gives
    a scalar.

    >>> import torch
    >>> from pyfuse.losses import SSIM
    >>> grey = torch.full((1, 1, 16, 16), 128.0)
    >>> round(SSIM(data_range=255)(grey, grey / 2).item(), 3)
    0.8
    """

    data_range: float = 1.0

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ssim(x, y, self.data_range)


@dataclass(eq=False)
class MSSSIM(DataclassModule):
    """`ms_ssim` as a module: the five-scale structural similarity of Wang et al. (2003), which is 1 for equal images.

        MS-SSIM = cs_1^0.0448 * cs_2^0.2856 * cs_3^0.3001 * cs_4^0.2363 * ssim_5^0.1333

    Windows are not padded, so each side needs 161 pixels. It takes two (N, C, H, W) images on 0 to `data_range`, and
    gives a scalar.

    >>> import torch
    >>> from pyfuse.losses import MSSSIM
    >>> image = torch.rand(1, 1, 161, 161)
    >>> round(MSSSIM()(image, image).item(), 3), MSSSIM()(image, 1 - image).item()
    (1.0, 0.0)
    """

    data_range: float = 1.0

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ms_ssim(x, y, self.data_range)
