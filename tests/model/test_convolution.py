import jax
import numpy as np
from jax import lax

from sparsereel.model.convolution import convolve


def test_values_and_gradients_match_the_grouped_convolution():
    rng = np.random.default_rng(0)
    (x, d_out), kernel = rng.standard_normal((2, 2, 4, 2, 6, 3), np.float32), rng.standard_normal((3, 5, 3, 3), "f")

    def grouped(x, kernel):
        options = {"dimension_numbers": ("NDHWC", "DHWIO", "NDHWC"), "feature_group_count": 3, "precision": "highest"}
        return lax.conv_general_dilated(x, kernel[..., None, :], (1, 1, 1), "SAME", **options)

    def results(function):
        out, pullback = jax.vjp(jax.jit(function), x, kernel)
        return out, *pullback(d_out)

    for got, want in zip(results(convolve), results(grouped), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)
