"""Warms a PyTorch model up once, and then forks workers that share its packed weights."""

import multiprocessing

import torch
from torch import nn

import tenon.torch

model = nn.Sequential(nn.ConvTranspose1d(256, 128, 16, 8, 4), nn.LeakyReLU(), nn.ConvTranspose1d(128, 64, 16, 8, 4))


def answer(frames):
    """Returns the length of the audio, and how many bytes of weights this request had to pack."""
    before = tenon.cache_bytes()
    with torch.inference_mode():
        return model(torch.randn(1, 256, frames)).shape[-1], tenon.cache_bytes() - before


threads = max(torch.get_num_threads() // 2, 1)
torch.set_num_threads(1)
tenon.torch.enable()
tenon.torch.freeze(model.eval())
print("warming up:", answer(200))
with multiprocessing.get_context("fork").Pool(2, torch.set_num_threads, (threads,)) as pool:
    print("in the workers:", pool.map(answer, [200, 210]))
