"""The whole models that no package has."""

from itertools import pairwise

from torch import nn


class Recurrent(nn.Module):
    """An LSTM on (N, C, T) that keeps its state from one chunk to the next."""

    def __init__(self, *args, **kwargs):
        super().__init__()
        self.lstm, self.state = nn.LSTM(*args, **kwargs), None

    def forward(self, x):
        y, self.state = self.lstm(x.permute(2, 0, 1), self.state)
        return y.permute(1, 2, 0)


def convolutions(*widths):
    layers = ((nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True)) for a, b in pairwise(widths))
    return nn.Sequential(*(part for layer in layers for part in layer))


class SegNetLevel(nn.Module):
    def __init__(self, inputs, outputs, stages):
        super().__init__()
        widths = stages[0]
        self.down, self.up = convolutions(inputs, *widths), convolutions(*widths, outputs)
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)
        self.inner = SegNetLevel(widths[0], widths[0], stages[1:]) if stages[1:] else nn.Identity()

    def forward(self, x):
        x, indices = self.pool(self.down(x))
        return self.up(self.unpool(self.inner(x), indices))


def dcgan():
    layers = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for a, b in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(a), nn.ReLU(True), nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def segnet():
    stages = ([64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3)
    return nn.Sequential(SegNetLevel(3, 64, stages), nn.Conv2d(64, 12, 1))


def acoustic_model():
    return nn.Sequential(Recurrent(320, 1024, 3, proj_size=320), nn.Conv1d(320, 1024, 1), nn.LogSoftmax(1))
