from copy import deepcopy

import pytest
import torch
from torch import nn

from pyfuse.training import Soap


def remaining_loss(kind, **options):
    """Least squares on inputs that are nearly collinear, as neighbouring pixels are."""
    torch.manual_seed(0)
    inputs = torch.randn(200, 1) + 0.03 * torch.randn(200, 6)
    parameters = first, bias, second = [nn.Parameter(torch.randn(shape)) for shape in ((4, 6), (4,), (4, 2, 3))]
    optimiser = kind(parameters, **options)
    for step in range(300):
        optimiser.zero_grad()
        loss = (inputs @ first.T + bias).square().mean() + (inputs @ second.view(4, 6).T).square().mean()
        loss.backward()
        optimiser.param_groups[0]["lr"] = 0.05 * (1 - step / 300)
        optimiser.step()
    return loss.item()


def test_it_gets_far_further_than_adam_on_collinear_inputs():
    assert remaining_loss(Soap) < remaining_loss(torch.optim.Adam) / 100


def test_sides_too_long_to_rotate_give_adam():
    adam = remaining_loss(torch.optim.Adam, betas=(0.9, 0.99))
    assert remaining_loss(Soap, max_precondition_side=0) == pytest.approx(adam, rel=0.01)


def test_any_parameters_in_groups_continue_from_a_state_dict():
    values = [
        torch.randn(3, 4),
        torch.randn(3, 4),
        torch.tensor(1.0),
        torch.randn(4, 3).double().T,
        torch.ones(0),
        torch.ones(2),
    ]

    def optimiser_of(values):
        parameters = [nn.Parameter(x.clone()) for x in values]
        return parameters, Soap([{"params": parameters[:-1]}, {"params": parameters[-1:], "lr": 0}], lr=0.01)

    def take_steps(parameters, optimiser):
        for _ in range(15):
            optimiser.zero_grad()
            optimiser.step(lambda: sum(x.square().sum() for x in parameters[1:]).backward())

    parameters, optimiser = optimiser_of(values)
    take_steps(parameters, optimiser)
    copies, resumed = optimiser_of([x.detach() for x in parameters])
    resumed.load_state_dict(deepcopy(optimiser.state_dict()))
    take_steps(parameters, optimiser)
    take_steps(copies, resumed)
    assert all(map(torch.equal, parameters, copies))
    assert list(map(torch.equal, parameters, values)) == [True, False, False, False, True, True]
