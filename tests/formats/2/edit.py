from torch import nn


def edit(model):
    model.decoder.blocks[0].ffn.activation = nn.PReLU()
