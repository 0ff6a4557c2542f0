"""What the JAX tests share."""

import jax
import jax.numpy as jnp
import numpy as np

import tenon

jax.config.update("jax_disable_most_optimizations", True)  # Compiling the oracles is most of these tests' time.


def noise(*shapes):
    rng = np.random.default_rng(0)
    return [jax.device_put(rng.uniform(-1, 1, shape).astype(np.float32)) for shape in shapes]


def assert_close(got, expected, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=0))


def with_gradients(function, *args):
    """The outputs, and the gradients of every argument under uneven output gradients."""

    @jax.jit
    def both(*args):
        outputs, pull_back = jax.vjp(function, *args)
        return outputs, pull_back(
            jax.tree.map(lambda y: jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype), outputs)
        )

    return both(*args)


def calls_of(function, *args):
    tenon.reset_stats()
    return jax.block_until_ready(function(*args)), tenon.stats()
