"""Runs a torch module's methods on NumPy arrays, so that one definition serves both libraries.

Torch's overhead of several microseconds per operation would dominate a single env's step.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from effectwrap.core.types import Array
from effectwrap.training.jit import jit
from effectwrap.training.torch_scope import Module, to_numpy

Values = Any
"""A tensor, or a float32 array."""

# BLAS does 2.5 times as many multiplications per second as the sparse loop, but costs 10 us a call.
_MIN_DENSE_FRACTION, _MIN_DENSE_PRODUCTS, _MIN_DENSE_ROWS = 0.3, 2**19, 8


def get_array_namespace(values: Values) -> ModuleType:
    """Return `numpy` for an array and `torch` for a tensor."""
    return np if isinstance(values, np.ndarray) else torch


def convert_to_tensor(values: object) -> torch.Tensor:
    """Copy `values` to a tensor, which is float32 unless they are indices."""
    array = np.asarray(values)
    return torch.tensor(array if array.dtype == np.int64 else array.astype(np.float32))


def copy_to_numpy(module: Module) -> Module:
    """Return a snapshot of `module` whose parameters and buffers are NumPy arrays."""
    if isinstance(module, nn.Linear):
        return cast(Module, _NumpyLinear(module))
    copy = object.__new__(type(module))
    children = {name: copy_to_numpy(child) for name, child in module.named_children()}
    tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    arrays = {name: to_numpy(tensor).copy() for name, tensor in tensors}
    # Instance attributes take precedence over nn.Module's parameter lookup.
    vars(copy).update(vars(module) | arrays | children, _modules=children)
    return copy


def apply_linear(layer: nn.Module, inputs: Values, *, relu: bool = False) -> Values:
    """Apply a linear layer to (rows, features) inputs. The NumPy path exploits sparsity."""
    if not isinstance(layer, _NumpyLinear):
        outputs = layer(inputs)
        return outputs.relu_() if relu else outputs
    if len(inputs) >= _MIN_DENSE_ROWS and len(inputs) * layer.weight.size >= _MIN_DENSE_PRODUCTS:
        sample = inputs[:: len(inputs) // _MIN_DENSE_ROWS]
        if np.count_nonzero(sample) >= _MIN_DENSE_FRACTION * sample.size:
            return _apply_dense_linear(inputs, layer.weight, layer.bias, relu)
    return apply_sparse_linear(inputs, layer.weight, layer.bias, relu)


def relu(values: Values) -> Values:
    """Return `max(values, 0)`."""
    return np.maximum(values, 0) if isinstance(values, np.ndarray) else values.relu()


def take_rows(values: Values, indices: Values) -> Values:
    """Return `values[indices]`, avoiding the slow, nondeterministic gradient of torch indexing."""
    if isinstance(values, np.ndarray):
        return values.take(indices, 0)
    return values.index_select(0, indices)


def map_masked(function: Callable[..., Values], mask: Values, *inputs: Values) -> Values:
    """Apply `function` to the rows of `inputs` where `mask` is true. Other results are zero."""
    if not isinstance(mask, np.ndarray):  # an exported graph has fixed shapes
        rows = function(*(values.flatten(0, mask.ndim - 1) for values in inputs))
        return rows.unflatten(0, mask.shape) * mask[..., None]
    rows = function(*(values[mask] for values in inputs))
    results = np.zeros((*mask.shape, rows.shape[-1]), rows.dtype)
    results[mask] = rows
    return results


def delay_rows(values: Values) -> Values:
    """Move each row of `values` to the next index, and fill the first with zeros."""
    if not isinstance(values, np.ndarray):
        return torch.cat([torch.zeros_like(values[:1]), values[:-1]])
    delayed = np.zeros(values.shape, values.dtype)
    delayed[1:] = values[:-1]
    return delayed


def silu(values: Values) -> Values:
    """Return `values * sigmoid(values)`."""
    if not isinstance(values, np.ndarray):
        return nn.functional.silu(values)
    half = 0.5 * values
    return half * np.tanh(half) + half


def detach(values: Values) -> Values:
    """Detach a tensor from the autograd graph; return an array unchanged."""
    return values if isinstance(values, np.ndarray) else values.detach()


def invert_matrices(matrices: Values) -> Values:
    """Invert (batch, n, n) positive definite matrices."""
    if isinstance(matrices, np.ndarray):
        return _invert_small_matrices(matrices)
    if not torch.compiler.is_exporting():
        return torch.linalg.inv(matrices)
    # ONNX has no inverse operator: use Gauss-Jordan without pivoting, on a batch of size 1.
    size = int(matrices.shape[-1])
    identity = torch.tensor(np.eye(size))
    rows = torch.cat([matrices[0].double(), identity], 1)
    for pivot in range(size):
        row = rows[pivot] / rows[pivot, pivot]
        rows = rows - (rows[:, pivot] - identity[pivot])[:, None] * row
    return rows[None, :, size:].float()


def matmul(values: Values, matrix: Values) -> Values:
    """Return `values @ matrix` in one BLAS call; NumPy's `@` makes one per leading index."""
    if not isinstance(values, np.ndarray):
        return values @ matrix
    return values.reshape(-1, len(matrix)).dot(matrix).reshape(*values.shape[:-1], matrix.shape[1])


class _NumpyLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self.weight = to_numpy(layer.weight).T.copy()
        self.bias = None if layer.bias is None else to_numpy(layer.bias).copy()

    def __call__(self, inputs: Array) -> Array:
        outputs: Array = matmul(inputs, self.weight)
        if self.bias is not None:
            outputs += self.bias
        return outputs


@jit
def _invert_small_matrices(matrices: Array) -> Array:
    """Gauss-Jordan in place, without pivoting. LAPACK's overhead is ten times this work."""
    inverses, size = matrices.astype(np.float64), matrices.shape[1]
    for matrix in inverses:
        for pivot in range(size):
            scale, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1
            for column in range(size):
                matrix[pivot, column] *= scale
            for row in range(size):
                if row != pivot:
                    factor, matrix[row, pivot] = matrix[row, pivot], 0
                    for column in range(size):
                        matrix[row, column] -= factor * matrix[pivot, column]
    return inverses.astype(matrices.dtype)


def _apply_dense_linear(inputs: Array, weight: Array, bias: Array | None, relu: bool) -> Array:
    """Multiply in torch, whose threads the user controls. With `out`, autocast does not apply."""
    outputs = np.empty((len(inputs), weight.shape[1]), np.float32)
    torch.mm(torch.from_numpy(inputs), torch.from_numpy(weight), out=torch.from_numpy(outputs))
    if bias is not None:
        outputs += bias
    return np.maximum(outputs, 0, out=outputs) if relu else outputs


@jit
def apply_sparse_linear(inputs: Array, weight: Array, bias: Array | None, relu: bool) -> Array:
    """Compute `inputs @ weight + bias` over the nonzero inputs only, unrolled by four."""
    feature_count, unit_count = weight.shape
    outputs = np.zeros((len(inputs), unit_count), np.float32)
    nonzero = np.empty(feature_count + 1, np.int64)
    for row in range(len(inputs)):
        x, total, count = inputs[row], outputs[row], 0
        for feature in range(feature_count):
            nonzero[count] = feature
            count += x[feature] != 0
        for start in range(0, count - 3, 4):
            i, j, k, m = nonzero[start], nonzero[start + 1], nonzero[start + 2], nonzero[start + 3]
            x0, x1, x2, x3 = x[i], x[j], x[k], x[m]
            w0, w1, w2, w3 = weight[i], weight[j], weight[k], weight[m]
            for unit in range(unit_count):
                total[unit] += (x0 * w0[unit] + x1 * w1[unit]) + (x2 * w2[unit] + x3 * w3[unit])
        for i in nonzero[count - count % 4 : count]:
            x0, w0 = x[i], weight[i]
            for unit in range(unit_count):
                total[unit] += x0 * w0[unit]
        for unit in range(unit_count):
            value = total[unit] if bias is None else total[unit] + bias[unit]
            total[unit] = max(value, np.float32(0)) if relu else value
    return outputs
