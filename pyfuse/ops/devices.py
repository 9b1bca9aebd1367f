"""Chooses the device that a job runs on."""

import os

import torch

from pyfuse.errors import InputError


def choose_device(name: str, share: bool = False) -> torch.device:
    """The default is the accelerator, if there is one. Under torchrun, each process takes that of its local rank.

    With `share`, ranks beyond the number of cards share them, where otherwise that is an error.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise InputError(f"device must be auto, cpu, cuda, cuda:1 or the like, not {name!r}") from error
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if share and device.index is None:
        index %= max(torch.accelerator.device_count(), 1)
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise InputError(f"device {device.type}:{index} is not available to this build of torch on this machine")
    return torch.device(device.type, index)
