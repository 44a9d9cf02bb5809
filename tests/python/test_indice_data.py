"""The attributes of `indice_dict` entries."""

import copy
import importlib.util
import itertools
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sparsevox.pytorch as sp
from sparsevox.pytorch.core import ImplicitGemmIndiceData, IndiceData
from support import OperatorCounter, make_random_input, run_python

LAYERS = {
    "subm": lambda library: library.SubMConv3d(3, 5, 3, dilation=(1, 2, 1), bias=False, indice_key="k"),
    "strided": lambda library: library.SparseConv3d(3, 5, 3, 2, 1, bias=False, indice_key="k"),
    "even": lambda library: library.SparseConv3d(3, 5, 2, 2, bias=False, indice_key="k"),
    "transposed": lambda library: library.SparseConvTranspose3d(3, 5, 3, 2, 1, bias=False, indice_key="k"),
    "pool": lambda library: library.SparseMaxPool3d((3, 3, 5), 2, 1, indice_key="k"),
}
SCALAR_ATTRIBUTES = ("spatial_shape", "out_spatial_shape", "is_subm", "ksize", "stride", "padding", "dilation")


def list_pairs(entry):
    """Returns the sorted (tap, input coordinates, output coordinates) of each pair."""
    inputs, outputs, pairs = entry.indices.tolist(), entry.out_indices.tolist(), entry.indice_pairs
    taps = (pairs[0] >= 0).nonzero()[:, 0].tolist()
    return sorted((tap, inputs[i], outputs[o]) for tap, i, o in zip(taps, *pairs[:, pairs[0] >= 0], strict=True))


def compute_expected_table(layer, x, y):
    """Returns the input row at `[tap, output row]`, from the definition of a convolution."""
    kernel, stride, padding, dilation = map(
        torch.tensor, (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    )
    padding = kernel // 2 * dilation if layer.subm else padding
    coarse, fine = (tensor.indices.cpu() for tensor in ((x, y) if layer.transposed else (y, x)))
    tables = []
    for tap in itertools.product(*map(range, layer.kernel_size)):
        neighbors = torch.cat([coarse[:, :1], coarse[:, 1:] * stride - padding + torch.tensor(tap) * dilation], 1)
        is_pair = (neighbors[:, None] == fine).all(2)
        is_pair = is_pair.T if layer.transposed else is_pair
        tables.append(torch.where(is_pair.any(1), is_pair.int().argmax(1), -1))
    return torch.stack(tables).int()


@pytest.mark.parametrize("name", LAYERS)
def test_pairs_tables_and_masks_match_the_definition(device, name):
    x, layer = make_random_input(device, rows=60), LAYERS[name](sp).to(device)
    y = layer(x)
    entry, table = y.indice_dict["k"], compute_expected_table(layer, x, y)
    assert isinstance(entry, IndiceData) and isinstance(entry, ImplicitGemmIndiceData)
    assert (entry.stride, entry.padding, entry.dilation) == (layer.stride, layer.padding, layer.dilation)
    assert entry.indice_pairs.shape == (2, len(table), 60) and entry.indice_pairs.dtype == torch.int32
    assert torch.equal(entry.pair_fwd.cpu(), table)
    for tap, (pairs, backward) in enumerate(zip(entry.indice_pairs.unbind(1), entry.pair_bwd, strict=True)):
        expected = sorted([i, o] for o, i in enumerate(table[tap].tolist()) if i >= 0)
        assert sorted(pairs.T[: len(expected)].tolist()) == expected and (pairs[:, len(expected) :] == -1).all()
        assert [[i, o] for i, o in enumerate(backward.tolist()) if o >= 0] == expected
        assert entry.indice_pair_num[tap] == (0 if layer.subm and tap >= len(table) // 2 else len(expected))

    (masks,), (order,) = entry.pair_mask_fwd_splits, entry.mask_argsort_fwd_splits
    bits = torch.stack([masks[:, tap // 32] >> tap % 32 & 1 for tap in range(len(table))])
    assert torch.equal(bits.bool().cpu(), table[:, order.cpu()] >= 0)
    words = (masks.long() & 0xFFFFFFFF).tolist()
    assert words == sorted(words) and sorted(order.tolist()) == list(range(table.shape[1]))
    assert [mask.tolist() for mask in entry.masks] == [[0xFFFFFFFF]]
    assert [len(masks) for masks in entry.pair_mask_bwd_splits] == ([] if layer.subm else [60])


def describe_entries(library):
    """Returns the attributes of each layer's entry, in a form that does not depend on the order of the output rows."""
    torch.manual_seed(0)
    x, descriptions = make_random_input("cpu", rows=60), {}
    for name, make_layer in LAYERS.items():
        layer = make_layer(library).eval()
        layer.algo = library.ConvAlgo.Native
        entry = layer(library.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2)).indice_dict["k"]
        attributes = [getattr(entry, attribute) for attribute in SCALAR_ATTRIBUTES]
        descriptions[name] = [*attributes, entry.indice_pairs.shape, entry.indice_pair_num.tolist(), list_pairs(entry)]
    return descriptions


@pytest.mark.skipif(importlib.util.find_spec("spconv") is None, reason="spconv is not installed")
def test_entries_match_spconv(tmp_path):
    script = f"""
import pickle, sys, spconv.pytorch
sys.path.insert(0, {str(Path(__file__).parent)!r})
from {__name__} import describe_entries
with open(sys.argv[1], "wb") as file:
    pickle.dump(describe_entries(spconv.pytorch), file)
"""
    run_python("-c", script, tmp_path / "entries", OMP_NUM_THREADS="1")
    assert describe_entries(sp) == pickle.loads((tmp_path / "entries").read_bytes())


def test_pairs_are_computed_once_on_first_access(device):
    with OperatorCounter() as counter:
        entry = LAYERS["even"](sp).to(device)(make_random_input(device)).indice_dict["k"]
        assert counter.counts["indice_pairs"] == 0
        with torch.inference_mode():
            pairs = entry.indice_pairs
        assert entry.indice_pairs is pairs and entry.indice_pair_num.sum() == (pairs[0] >= 0).sum()
    assert counter.counts["indice_pairs"] == 1 and not pairs.is_inference()
    for copied in (copy.deepcopy(entry), pickle.loads(pickle.dumps(entry))):
        assert torch.equal(copied.indice_pairs, pairs)
    with pytest.raises(AttributeError):
        entry.indice_pairs = pairs


def test_pairs_requested_on_a_busy_stream_are_correct_on_another(gpu):
    x, layer = make_random_input(gpu), LAYERS["even"](sp).to(gpu)
    expected, entry = layer(x).indice_dict["k"].indice_pairs, layer(x).indice_dict["k"]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert entry.indice_pairs.shape == expected.shape
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(entry.indice_pairs, expected)
    torch.cuda.synchronize()


@pytest.mark.parametrize("row_count", [0, 60])
@pytest.mark.parametrize("name", ["subm", "strided", "transposed"])
def test_entry_pairs_reproduce_the_layer(device, name, row_count):
    x, layer = make_random_input(device, rows=row_count, duplicates=10), LAYERS[name](sp).to(device)
    y = layer(x)
    entry = y.indice_dict["k"]
    convolve = sp.functional.indice_subm_conv if layer.subm else sp.functional.indice_conv
    actual = convolve(x.features, layer.weight, entry.indice_pairs, entry.indice_pair_num, len(y.features))
    assert_close(actual, y.features)
    assert len(entry.pair_mask_fwd_splits[0]) == len(y.features)


def test_pairs_refer_to_the_rows_that_remain_after_pruning(device):
    y = LAYERS["strided"](sp).to(device)(make_random_input(device))
    mask = torch.arange(len(y.features), device=device) % 2 == 0
    expected = y.indice_dict["k"].pair_fwd[:, mask]
    assert torch.equal(sp.functional.prune(y, mask).indice_dict["k"].pair_fwd, expected)


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("name", ["strided", "transposed"])
def test_inverse_layer_accepts_a_constructed_entry(device, name, batch_size):
    x = make_random_input(device)
    x.batch_size = batch_size
    y = LAYERS[name](sp).to(device)(x)
    inverse = sp.SparseInverseConv3d(5, 3, 3, "k").to(device)
    expected, entry = inverse(y), y.indice_dict["k"]
    names = (*SCALAR_ATTRIBUTES, "out_indices", "indices", "indice_pairs", "indice_pair_num", "algo")
    arguments = {name: getattr(entry, name) for name in names}
    y.indice_dict["k"] = IndiceData(**arguments)
    assert_close(inverse(y).dense(), expected.dense())
    y.indice_dict["k"] = IndiceData(**arguments | {"indice_pairs": entry.indice_pairs.flip(1)})
    with pytest.raises(ValueError, match=r"indice_dict.*ksize \[3, 3, 3\].*other pairs"):
        inverse(y)
