"""The fast paths for arrays agree with torch and NumPy."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from effectwrap.training.numpy_backend import apply_linear, copy_to_numpy, invert_matrices


@given(st.sampled_from([0, 1, 7, 300]), st.floats(0, 1), st.booleans(), st.booleans())
def test_sparse_and_dense_linear_layers_agree_with_torch(row_count, density, has_bias, relu):
    rng, layer = np.random.default_rng(0), torch.nn.Linear(70, 40, has_bias)
    inputs = np.float32(rng.normal(size=(row_count, 70)) * (rng.random((row_count, 70)) < density))
    expected = apply_linear(layer, torch.tensor(inputs), relu=relu).detach()
    with torch.autocast("cpu"):  # a caller's mode must not lower the precision
        actual = apply_linear(copy_to_numpy(layer), inputs, relu=relu)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(st.integers(1, 16), st.floats(-3, 4))
def test_inverse_agrees_with_numpy(size, log_scale):
    factors = np.random.default_rng(size).normal(size=(3, size, 2))
    matrices = np.float32(np.eye(size) + 10**log_scale * factors @ factors.swapaxes(1, 2))
    np.testing.assert_allclose(invert_matrices(matrices), np.linalg.inv(matrices), atol=1e-6)
