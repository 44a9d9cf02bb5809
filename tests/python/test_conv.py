"""Convolutions against dense float64 references, and their conventions."""

import pytest
import torch
from torch.testing import assert_close

import sparsevox.pytorch as sp
from support import (
    clone_without_cache,
    compute_dense_conv,
    compute_dense_transposed_conv,
    compute_relative_error,
    find_first_rows,
    gather_rows,
    make_input,
    make_network,
    make_random_input,
    scatter_to_dense,
)

LAYERS = {
    "subm": lambda: sp.SubMConv3d(3, 5, 3),
    "subm-dilated": lambda: sp.SubMConv3d(3, 5, 3, stride=2, padding=5, dilation=(1, 2, 3)),
    "subm-1d": lambda: sp.SubMConv1d(3, 5, 3),
    "subm-2d": lambda: sp.SubMConv2d(3, 5, (1, 3)),
    "strided": lambda: sp.SparseConv3d(3, 5, 3, 2, (0, 1, 1)),
    "strided-dilated": lambda: sp.SparseConv3d(3, 5, 3, 1, 1, 2),
    "strided-even": lambda: sp.SparseConv3d(3, 5, 2, 2),
    "strided-311": lambda: sp.SparseConv3d(3, 5, (3, 1, 1), (2, 1, 1)),
    "strided-1": lambda: sp.SparseConv2d(3, 5, 1, 2),
    "transposed": lambda: sp.SparseConvTranspose3d(3, 5, 3, 2, 1),
    "transposed-padded": lambda: sp.conv.SparseConvolution(3, 3, 5, 2, 2, transposed=True, output_padding=1),
}


def assert_matches_reference(layer, x, output, reference):
    """Checks values and gradients. `reference` maps features and a weight to the output's rows."""
    inputs = (x.features, layer.weight, layer.bias)
    reference_inputs = [tensor.detach().cpu().requires_grad_() for tensor in inputs]
    expected = reference(*reference_inputs[:2]) + reference_inputs[2]
    gradient = torch.randn_like(expected)
    assert_close(output.features.cpu(), expected)
    actual = torch.autograd.grad(output.features, inputs, gradient.to(x.features.device))
    assert_close(actual, torch.autograd.grad(expected, reference_inputs, gradient), check_device=False)


@pytest.mark.parametrize("duplicates", [0, 20])
@pytest.mark.parametrize("name", LAYERS)
def test_matches_dense(device, name, duplicates):
    layer = LAYERS[name]().to(device, torch.float64)
    shape = [(90,), (12, 13), (7, 8, 9)][layer.ndim - 1]
    x = make_random_input(device, shape, 90, duplicates=duplicates, dtype=torch.float64)
    x.features.requires_grad_()
    y = layer(x)
    indices, out_indices = x.indices.cpu(), y.indices.cpu()

    def convolve_dense(features, weight):
        grid = scatter_to_dense(features, indices, shape, 2)
        if layer.transposed:
            return compute_dense_transposed_conv(
                grid, weight, layer.stride, layer.padding, layer.dilation, y.spatial_shape
            )
        if layer.subm:
            padding = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
            return compute_dense_conv(grid, weight, 1, padding, layer.dilation)
        return compute_dense_conv(grid, weight, layer.stride, layer.padding, layer.dilation)

    def compute_reference(features, weight):
        rows = gather_rows(convolve_dense(features, weight), out_indices)
        if layer.subm:  # the centre tap reads its own row
            taps = weight.flatten(1, -2)
            rows = rows + (features - features[find_first_rows(indices)]) @ taps[:, taps.shape[1] // 2].T
        return rows

    window_counts = convolve_dense(torch.ones(len(indices), 1), torch.ones(1, *layer.kernel_size, 1))[:, 0]
    assert y.spatial_shape == list(window_counts.shape[1:])
    assert torch.equal(out_indices, indices if layer.subm else window_counts.nonzero().int())
    assert_matches_reference(layer, x, y, compute_reference)


@pytest.mark.parametrize("duplicates", [0, 20])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), (2, 0)])
def test_inverse_matches_dense(device, kernel, padding, duplicates):
    x = make_random_input(device, duplicates=duplicates, dtype=torch.float64)
    downsampled = sp.SparseConv3d(3, 5, kernel, 2, padding, indice_key="k").to(device, torch.float64)(x)
    downsampled = downsampled.replace_feature(downsampled.features.detach().requires_grad_())
    layer = sp.SparseInverseConv3d(5, 3, kernel, "k").to(device, torch.float64)
    y = layer(downsampled)
    assert y.spatial_shape == x.spatial_shape and torch.equal(y.indices, x.indices)

    def compute_reference(features, weight):
        grid = scatter_to_dense(features, downsampled.indices.cpu(), downsampled.spatial_shape, 2)
        return gather_rows(
            compute_dense_transposed_conv(grid, weight, 2, [padding] * 3, 1, x.spatial_shape), x.indices.cpu()
        )

    assert_matches_reference(layer, downsampled, y, compute_reference)


def test_four_axes(device):
    x, layer_3d = make_random_input(device), sp.SparseConv3d(3, 5, 3, 2, 1).to(device)
    layer = sp.SparseConv4d(3, 5, (1, 3, 3, 3), (1, 2, 2, 2), (0, 1, 1, 1)).to(device)
    layer.load_state_dict({"weight": layer_3d.weight[:, None], "bias": layer_3d.bias})
    y = layer(sp.SparseConvTensor(x.features, x.indices[:, [0, 0, 1, 2, 3]], [2, *x.spatial_shape], 2))
    assert torch.equal(y.indices[:, 1:], layer_3d(x).indices)
    assert_close(y.features, layer_3d(x).features)


def test_second_derivatives(device):
    x, layer = make_random_input(device, rows=40, dtype=torch.float64), LAYERS["strided"]().to(device, torch.float64)

    def run_layer(features, weight, bias):
        return layer._conv_forward(True, x.replace_feature(features), weight, bias).features

    assert torch.autograd.gradgradcheck(
        run_layer, (x.features.requires_grad_(), layer.weight, layer.bias), fast_mode=True
    )


def set_weights(layer, values, device):
    layer.weight.data.view(-1).copy_(torch.as_tensor(values))
    return layer.to(device)


def test_kernel_one_reads_its_weight_as_spconv_does(device):
    x = make_input(device, [[1, 0]], [[0, 2, 2]], [4, 4])
    for layer, expected in [
        (sp.SubMConv2d(2, 3, 1, padding=1, bias=False), [1, 2, 3]),
        (sp.SparseConv2d(2, 3, 1, bias=False), [1, 2, 3]),
        (sp.SparseConv2d(2, 3, 1, 2, bias=False), [1, 3, 5]),
    ]:
        assert set_weights(layer, range(1, 7), device)(x).features.tolist() == [expected]
    assert sp.SparseConv2d(2, 3, 1, 1, (1, 0)).to(device)(x).indices.tolist() == [[0, 3, 2]]
    down = sp.SparseConv2d(2, 3, 1, 2, indice_key="k").to(device)(x)
    restored = set_weights(sp.SparseInverseConv2d(3, 2, 1, "k", bias=False), range(1, 7), device)(down)
    assert restored.indices.tolist() == [[0, 2, 2]]
    assert_close(restored.features, down.features @ torch.arange(1.0, 7, device=device).view(3, 2))


def test_empty_input_returns_empty_output_and_zero_gradients(device):
    model = make_network().to(device)
    y = model(make_random_input(device, rows=0))
    assert y.features.shape == (0, 5) and y.indices.shape == (0, 4) and not y.dense().any()
    y.features.sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_input_without_output_sites(device):
    y = LAYERS["strided"]().to(device)(make_input(device, [[1, 2, 3]], [[0, 7, 153, 142]], [8, 200, 200]))
    assert y.spatial_shape == [3, 100, 100]
    assert sp.SubMConv3d(5, 3, 3).to(device)(y).features.shape == (0, 3)


def test_non_contiguous_arguments(device):
    x, layer = make_random_input(device), LAYERS["subm"]().to(device)
    expected = layer(x).features
    padded = torch.cat([x.features[:, :1], x.features], 1)
    layer.weight.data = layer.weight.data.permute(4, 3, 2, 1, 0).contiguous().permute(4, 3, 2, 1, 0)
    y = layer(sp.SparseConvTensor(padded[:, 1:], x.indices.T.contiguous().T, x.spatial_shape, 2))
    assert torch.equal(y.features, expected)
    ones = torch.autograd.grad(expected, layer.weight, torch.ones_like(expected))[0]
    assert torch.equal(torch.autograd.grad(y.features.sum(), layer.weight)[0], ones)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_autocast_is_the_same_in_both_modes(device, dtype, tolerance):
    x, layer = make_random_input(device), LAYERS["subm"]().to(device)
    x.features.requires_grad_()

    def run_step(training, use_autocast):
        with torch.autocast(device, dtype, enabled=use_autocast):
            output = layer.train(training)(x).features
        return output, *torch.autograd.grad(output, (x.features, layer.weight, layer.bias), output.detach())

    trained = run_step(True, True)
    assert [tensor.dtype for tensor in trained] == [dtype] + [torch.float32] * 3
    assert all(map(torch.equal, trained, run_step(False, True)))
    assert max(map(compute_relative_error, trained, run_step(True, False))) < tolerance
    with torch.no_grad(), torch.autocast(device, dtype):
        assert torch.equal(layer(x).features, trained[0])


def test_residual_and_activation(device):
    x, layer = make_random_input(device), LAYERS["subm"]().to(device)
    unfused = layer(x)
    layer.act_type, layer.act_alpha = type(layer.act_type).LeakyReLU, 0.25
    assert_close(layer(x, unfused).features, torch.nn.functional.leaky_relu(2 * unfused.features, 0.25))


def test_steps_are_bitwise_deterministic(device):
    x, model = make_random_input(device, (20, 30, 30), 3000, duplicates=100), make_network().to(device)

    def run_step():
        output = model(clone_without_cache(x)).features
        return output, *torch.autograd.grad(output, list(model.parameters()), output.detach())

    first = run_step()
    assert all(all(map(torch.equal, first, run_step())) for _ in range(3))


def test_side_stream(gpu):
    x, layer = make_random_input(gpu), sp.SubMConv3d(3, 5, 3).to(gpu)
    cached, delayed_features = layer(x), torch.zeros_like(x.features)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(layer(cached.replace_feature(delayed_features.copy_(x.features))).features, cached.features)


def test_invalid_input_raises_a_descriptive_error_and_the_next_call_succeeds(device):
    x, layer = make_random_input(device), LAYERS["subm"]().to(device)
    expected = layer(x).features
    cases = [
        (lambda: layer(make_input(device, [[1, 2, 3]], [[0, 0, 0, 4]], [4, 4, 4])), "axis 2.*below 4.*row 0"),
        (lambda: layer(make_input(device, [[1, 2, 3]], [[0, -1, 0, 0]], [4, 4, 4])), "axis 0.*got -1"),
        (lambda: layer(make_input(device, [[1, 2, 3]], [[1, 0, 0, 0]], [4, 4, 4])), "batch index"),
        (lambda: layer(x.replace_feature(x.features[1:])), r"features.*150.*149"),
        (lambda: sp.SubMConv3d(3, 5, 1).to(device)(x.replace_feature(x.features[1:])), r"features.*150.*149"),
        (lambda: layer(x.replace_feature(x.features.double())), "weight.*float64.*float32"),
        (lambda: sp.SparseConvTensor(x.features, x.indices.long(), [7, 8, 9], 2), "indices.*int32.*int64"),
        (lambda: sp.SparseConvTensor(x.features, x.indices, [7, 8], 2), r"indices.*\[7, 8\]"),
        (lambda: sp.SparseConvTensor(x.features, x.indices, [7, 8, 9.5], 2), "spatial_shape.*9.5"),
        (
            lambda: LAYERS["strided-311"]().to(device)(make_random_input(device, (2, 9, 9))),
            r"axis 0, of size 2.*\[3, 1, 1\]",
        ),
        (lambda: sp.SubMConv3d(3, 5, 2).to(device)(x), "kernel_size.*odd"),
        (lambda: sp.SubMConv3d(3, 5, (3, 3)), r"kernel_size.*\[3, 3\]"),
        (lambda: sp.SubMConv2d(3, 5, 3).to(device)(x), "2 axes"),
        (lambda: sp.SubMConv3d(4, 5, 3, groups=2), "groups.*4.*5.*got 2"),
    ]
    for call, message in cases:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
        assert torch.equal(layer(x).features, expected)


CHANNEL_CHECK_LAYERS = {
    "subm": lambda: sp.SubMConv3d(4, 6, 3),
    "strided": lambda: sp.SparseConv3d(4, 6, 3, 2),
    "transposed": lambda: sp.SparseConvTranspose3d(4, 6, 3, 2),
    "inverse": lambda: sp.SparseInverseConv3d(4, 6, 1, "k"),
    "pointwise": lambda: sp.SubMConv3d(4, 6, 1),
    "grouped": lambda: sp.SubMConv3d(4, 6, 3, groups=2),
}


@pytest.mark.parametrize("channel_count", [2, 3, 8])
@pytest.mark.parametrize("name", CHANNEL_CHECK_LAYERS)
def test_wrong_channel_count_is_reported_for_the_features(name, channel_count):
    x = sp.SparseMaxPool3d(1, 2, indice_key="k")(make_random_input("cpu", channels=channel_count))
    layer = CHANNEL_CHECK_LAYERS[name]()
    fused = sp.SparseSequential(layer, torch.nn.BatchNorm1d(6), torch.nn.ReLU())
    for call in (layer, lambda x: layer(x, onto=x), fused, torch.no_grad()(lambda x: fused.eval()(x))):
        with pytest.raises(ValueError, match=rf"^features: expected 4 channels.*got \[\d+, {channel_count}\]"):
            call(x)


def test_pair_list_functions_report_a_wrong_channel_count_for_the_features():
    x, weight = make_random_input("cpu"), torch.zeros(5, 3, 3, 3, 4)
    entry = sp.SubMConv3d(3, 5, 3, indice_key="k")(x).indice_dict["k"]
    pairs = (entry.indice_pairs, entry.indice_pair_num)
    for call in (
        lambda: sp.functional.indice_subm_conv(x.features, weight, *pairs, 150),
        lambda: sp.ops.indice_conv_backward(x.features, weight, torch.zeros(150, 5), *pairs),
        lambda: sp.ops.implicit_gemm(x.features, weight, entry.pair_fwd, [], [], 150, [], True, True),
    ):
        with pytest.raises(ValueError, match=r"^features: expected 4 channels.*got \[150, 3\]"):
            call()


def test_int8_features_are_converted_to_the_weight_dtype(device):
    x, model = make_random_input(device), make_network().to(device).eval()
    features = torch.randint_like(x.features, -128, 128)
    assert_close(
        model(x.replace_feature(features.to(torch.int8))).features, model(x.replace_feature(features)).features
    )


def test_mixed_devices_are_rejected(gpu):
    with pytest.raises(RuntimeError, match=r"weight.*cuda:0.*cpu"):
        LAYERS["subm"]()(make_random_input(gpu))
    x = make_random_input("cpu")
    with pytest.raises(RuntimeError, match=r"features.*cpu.*cuda:0"):
        LAYERS["subm"]().to(gpu)(x.replace_feature(x.features.to(gpu)))
