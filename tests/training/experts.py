"""An edit: experts of which some are idle in each pass, and a router that keeps statistics."""

import torch
from torch import nn


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 3)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(4))  # one is never used
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("n_passes", torch.tensor(0))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        if self.training:
            self.n_passes = self.n_passes + 1
        y = torch.zeros_like(x)
        for index in choice.unique().tolist():
            y[choice == index] = self.experts[index](x[choice == index])
        return self.gain * weight[..., None] * y


def edit(model):
    for block in model.decoder.blocks:
        block.ffn = Experts(model.config.d_model)
