"""Inputs with negative coordinates, and dense float64 references for the MinkowskiEngine and TorchSparse APIs.

Coordinates here have the batch index first, and include the tensor stride.
"""

import itertools

import torch
from torch.nn import functional

# The dense grids span the coordinates from -RADIUS to RADIUS.
RADIUS = 18


def make_coordinates(row_count=120, first=-5, last=4, stride=1, dims=3):
    """Returns distinct coordinates of two samples in random order. `first` and `last` are in units of `stride`."""
    positions = torch.randint(first, last + 1, (row_count, dims)) * stride
    coordinates = torch.cat([torch.randint(2, (row_count, 1)), positions], 1).unique(dim=0)
    return coordinates[torch.randperm(len(coordinates))].int()


def make_features(coordinates, device, channel_count=3):
    return torch.randn(len(coordinates), channel_count, dtype=torch.float64).to(device).requires_grad_()


def list_offsets(axes, is_x_fastest, scale=1):
    """Returns each tap's offset, from the offsets on each axis."""
    step = -1 if is_x_fastest else 1
    return torch.tensor([offset[::step] for offset in itertools.product(*axes[::step])]) * scale


def round_down(coordinates, stride):
    """Returns the distinct coordinates after rounding down to multiples of `stride`, in coordinate order."""
    divisor = torch.tensor([1, *stride])
    return (coordinates // divisor * divisor).unique(dim=0).int()


def add_offsets(coordinates, offsets, stride=None):
    """Returns the distinct sums in coordinate order, or only those that are multiples of `stride`."""
    sums = (coordinates[:, None] + functional.pad(offsets, (1, 0))).flatten(0, 1).unique(dim=0).int()
    return sums if stride is None else sums[(sums[:, 1:] % torch.tensor(stride) == 0).all(1)]


def _get_dense_index(coordinates):
    coordinates = coordinates.cpu().long()
    assert coordinates[:, 1:].abs().max() <= RADIUS
    return coordinates[:, 0], *(coordinates[:, 1:] + RADIUS).T


def scatter_to_grid(features, coordinates, fill_value=0):
    """Returns `[2, *grid, channels]`."""
    shape = (2, *[2 * RADIUS + 1] * (coordinates.shape[1] - 1), features.shape[1])
    return torch.full(shape, fill_value, dtype=torch.float64).index_put(_get_dense_index(coordinates), features.cpu())


def gather_windows(features, coordinates, offsets, output_coordinates, fill_value=0):
    """Returns `[outputs, taps, channels]`: the dense grid at each output plus each offset."""
    neighbors = output_coordinates.cpu()[:, None] + functional.pad(offsets, (1, 0))
    grid = scatter_to_grid(features, coordinates, fill_value)
    return grid[_get_dense_index(neighbors.flatten(0, 1))].unflatten(0, neighbors.shape[:2])


def compute_dense_conv(features, coordinates, kernel, offsets, output_coordinates):
    """Returns the sum over the taps of the dense grid at each output plus the tap's offset, times its matrix."""
    windows = gather_windows(features, coordinates, offsets, output_coordinates)
    return torch.einsum("nti,tio->no", windows, kernel.cpu().reshape(len(offsets), *kernel.shape[-2:]))


def compute_dense_interpolation(features, coordinates, points, stride):
    """Samples the dense grid of multiples of `stride` with `grid_sample`."""
    grid = scatter_to_grid(features, coordinates)[:, ::stride, ::stride, ::stride].movedim(-1, 1)
    locations = (points.cpu()[:, 1:].flip(1) / RADIUS).expand(2, 1, 1, -1, -1)
    sampled = functional.grid_sample(grid, locations, align_corners=True)[:, :, 0, 0]
    return sampled[points.cpu()[:, 0].long(), :, torch.arange(len(points))]


def assert_close_with_gradients(actual, expected, inputs):
    """Compares two results, and their gradients with respect to `inputs`."""
    actual, expected, gradient = actual.cpu(), expected.cpu(), torch.randn(expected.shape, dtype=torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    gradients = [torch.autograd.grad(result, inputs, gradient, retain_graph=True) for result in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)


def randomize_parameters(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point() and (tensor.dim() == 1 or len(tensor) == 1):
            tensor.uniform_(0.5, 1.5)
    return module
