"""A user's model, loss and Dataset, with every awkward kind of parameter and of randomness."""

import random

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=4, dropout=0.2):
        super().__init__()
        self.channels = width  # only an attribute
        self.stem = nn.Sequential(nn.Conv2d(2, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout(dropout))
        self.frozen, self.first, self.second, self.unused = (nn.Conv2d(width, width, 1) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.second.weight = self.first.weight
        self.head = nn.Conv2d(width, 1, 1)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.tensor(-torch.inf))

    def forward(self, ir, vi):
        features = self.second(self.first(self.frozen(self.stem(torch.cat([ir, vi], 1)))).relu())
        return (self.gain * self.head(features)).sigmoid(), features


def loss(fused, ir, vi, features):
    return {"brightest": (fused - ir.maximum(vi)).abs().mean(), "sparse": 0.01 * features[0].abs().mean()}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.rand(1, 20, 24) * random.random(), np.random.randint(256, size=(20, 24, 3), dtype=np.uint8)
