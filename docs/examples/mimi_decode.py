"""Decodes audio with the pretrained Mimi codec of transformers, on stock PyTorch and with Tenon."""

import time

import torch
from transformers import MimiModel

import tenon.torch

SECONDS = 2


def timed(decode):
    """The audio, and the least milliseconds of a few calls."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        audio = decode()
        times.append(time.perf_counter() - start)
    return audio, min(times) * 1e3


@torch.inference_mode()
def main():
    model = MimiModel.from_pretrained("kyutai/mimi")
    t = torch.arange(SECONDS * model.config.sampling_rate) / model.config.sampling_rate
    chirp = torch.sin(2 * torch.pi * (200 + 100 * t) * t) / 2
    codes = model.encode(chirp[None, None], num_quantizers=8).audio_codes

    expected, stock_ms = timed(lambda: model.decode(codes).audio_values)
    tenon.torch.enable()
    audio, tenon_ms = timed(lambda: model.decode(codes).audio_values)

    difference = (audio - expected).abs().max() / expected.abs().max()
    print(f"stock {stock_ms:.1f} ms, Tenon {tenon_ms:.1f} ms; the audio differs by {difference:.1e} of its peak")
    print(tenon.report())
    assert difference < 1e-4


if __name__ == "__main__":
    main()
