import numpy as np
import pytest
import torch

from pyfuse import use_backend
from pyfuse.errors import InputError
from pyfuse.ops.luma import unit_luma, with_luma

LAYOUTS = {
    "packed": lambda x: x.contiguous(memory_format=torch.channels_last),
    "planar": lambda x: x,
    "sliced": lambda x: torch.stack([x, x.flip(3)], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 5, 67), (1, 1, 37, 1100), (1, 3, 37, 2100)], ids=str)
@pytest.mark.parametrize("partial", [False, True])
def test_lumas_match_the_formula(target, layout, shape, partial):
    image = torch.randint(256, shape, dtype=torch.uint8)
    new_luma, coverage = torch.rand(2, shape[0], 1, *shape[2:])
    new_luma = 1.2 * new_luma - 0.1
    old = np.einsum("nchw,c->nhw", image.numpy(), [0.299, 0.587, 0.114] if shape[1] == 3 else [1.0])[:, None]
    change = (255 * new_luma.double().numpy().clip(0, 1) - old) * (coverage.numpy() if partial else 1)
    arguments = [layout(x).to(target) for x in (image, new_luma, coverage)[: 2 + partial]]
    for backend in ("native", "reference"):
        with use_backend(backend):
            np.testing.assert_allclose(unit_luma(arguments[0]).cpu(), old / 255, atol=2e-7)
            got = with_luma(*arguments).cpu().numpy()
        assert got.dtype == np.uint8
        assert np.abs(got - (image.numpy() + change).clip(0, 255)).max() < 0.5001


def test_a_picture_keeps_its_pixels_under_its_own_luma(target):
    image = torch.randint(256, (1, 3, 40, 50), dtype=torch.uint8, device=target)
    assert torch.equal(with_luma(image, unit_luma(image)), image)


def test_other_types_are_refused():
    image = torch.zeros(1, 3, 4, 4, dtype=torch.uint8)
    with pytest.raises(InputError, match="must be uint8"):
        unit_luma(image.float())
    with pytest.raises(InputError, match="must be float32"):
        with_luma(image, image[:, :1])
