#!/usr/bin/env python3
"""Time a training step of an LSTM and of a U-Net beside eager PyTorch, which on a GPU uses cuDNN.

    python benchmarks/layers.py --scale gpu

A step is the loss, its gradient and AdamW, under fl.jit. It is timed and its first losses are checked as in
networks.py. Both compute in float32, with no TF32.
"""

import numpy as np
import torch

from fuseline import nn

import networks  # It puts the examples on the path.
import train_unet


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width):
        self.embedding, self.lstm = nn.Embedding(vocabulary, width), nn.LSTM(width, width, 2)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


class TheirRecurrent(torch.nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding, self.lstm = torch.nn.Embedding(vocabulary, width), torch.nn.LSTM(width, width, 2)
        self.head = torch.nn.Linear(width, vocabulary)

    forward = Recurrent.forward


def their_block(inputs, outputs):
    def half(inputs):
        convolution = torch.nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, torch.nn.GroupNorm(4, outputs), torch.nn.ReLU(inplace=True)

    return torch.nn.Sequential(*half(inputs), *half(outputs))


class TheirUNet(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        listed, widths = torch.nn.ModuleList, (2 * width, width)
        self.down = listed([their_block(1, width), their_block(width, 2 * width)])
        self.pool, self.bottom = torch.nn.MaxPool2d(2), their_block(2 * width, 4 * width)
        self.widen = listed([torch.nn.ConvTranspose2d(2 * each, each, 2, stride=2) for each in widths])
        self.up = listed([their_block(2 * each, each) for each in widths])
        self.head = torch.nn.Conv2d(width, len(train_unet.CLASSES), 1)

    def forward(self, x):
        skipped = []
        for down in self.down:
            skipped.append(x := down(x))
            x = self.pool(x)
        x = self.bottom(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([skipped.pop(), widen(x)], 1))
        return self.head(x).permute(0, 2, 3, 1)


def lstm_step(device):
    """Two layers, over 64 steps."""
    batch, width = (64, 512) if device == "cuda" else (32, 256)
    tokens = networks.RANDOM.integers(0, 256, (2, 64, batch))
    return networks.Training(lambda: Recurrent(256, width), TheirRecurrent(256, width), tokens, device)


def unet_step(device):
    batch, size, width = (16, 128, 32) if device == "cuda" else (8, 64, 16)
    images, labels = train_unet.pictures(batch, size, 0)
    pair = images, labels.astype(np.int64)
    return networks.Training(lambda: train_unet.UNet(width), TheirUNet(width), pair, device)


CASES = {"lstm_step": lstm_step, "unet_step": unet_step}

if __name__ == "__main__":
    networks.main(__doc__, CASES, "eager,fuseline")
