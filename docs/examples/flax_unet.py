"""An unchanged Flax U-Net, timed before and after tenon.jax.enable()."""

import statistics
import timeit

import flax.linen as nn
import jax
import jax.numpy as jnp

import tenon.jax


class UNet(nn.Module):
    widths: tuple[int, ...] = (32, 64, 128, 256)

    @nn.compact
    def __call__(self, x):
        def block(x, width):
            for _ in range(2):
                x = nn.relu(nn.Conv(width, (3, 3))(x))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(block(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = block(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Conv(2, (1, 1))(x)


def main():
    model, x = UNet(), jax.random.normal(jax.random.key(0), (2, 128, 128, 3))
    params = jax.jit(model.init)(jax.random.key(1), x)
    passes = {
        "inference": jax.jit(model.apply),
        "gradient": jax.jit(jax.grad(lambda params, x: jnp.mean(model.apply(params, x) ** 2))),
    }

    def milliseconds(function):
        times = timeit.repeat(lambda: jax.block_until_ready(function(params, x)), number=1, repeat=8)
        return 1e3 * statistics.median(times[1:])

    stock = {name: milliseconds(function) for name, function in passes.items()}
    tenon.jax.enable()
    for name, function in passes.items():
        print(f"{name}: {stock[name]:.0f} ms stock, {milliseconds(function):.0f} ms with Tenon")
    print(tenon.report())


if __name__ == "__main__":
    main()
