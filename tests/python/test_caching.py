"""When maps are reused, when they must not be, and when they are freed."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsevox.pytorch as sp
from support import OperatorCounter, clone_without_cache, make_network, make_random_input


@pytest.fixture
def layers(device):
    return sp.SubMConv3d(3, 5, 3).to(device), sp.SubMConv3d(5, 3, 3).to(device)


def test_unkeyed_layers_share_both_maps(device, layers):
    with OperatorCounter() as counter:
        sp.SparseSequential(*layers, *layers)(make_random_input(device)).features.sum().backward()
    assert [counter.counts[name] for name in ("sites", "kernel_map", "backward_map", "conv")] == [1, 1, 1, 4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_network_checks_its_input_once(device, mode):
    model = make_network().to(device).eval()
    with mode(), OperatorCounter() as counter:
        model(make_random_input(device))
    assert [counter.counts[name] for name in ("sites", "output_sites", "kernel_map", "fused_conv")] == [1, 1, 4, 4]


def test_a_tensor_rebuilt_field_by_field_keeps_its_maps(device, layers):
    y = layers[0](make_random_input(device))
    rebuilt = sp.SparseConvTensor(y.features, y.indices, y.spatial_shape, 2, y.grid, y.voxel_num, y.indice_dict)
    for name in ("benchmark", "benchmark_record", "thrust_allocator", "_timer", "force_algo", "int8_scale"):
        setattr(rebuilt, name, getattr(y, name))
    with OperatorCounter() as counter:
        layers[1](rebuilt)
    assert counter.counts["kernel_map"] == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("edit", ["in place", "replaced"])
def test_edited_indices_get_a_new_map(device, layers, mode, key, edit):
    layers[0].indice_key = layers[1].indice_key = key
    with mode():
        y = layers[0](make_random_input(device))
        before = layers[1](y).features
        if edit == "in place":
            y.indices[:, 1:] //= 2
        else:
            y.indices = y.indices.roll(1, 0)
        after = layers[1](y).features
        assert torch.equal(after, layers[1](clone_without_cache(y)).features) and not torch.equal(after, before)


def flip_through_data(indices):
    indices.data[:, 3] = 3 - indices[:, 3]


def flip_through_dlpack(indices):
    torch.from_dlpack(indices)[:, 3] = 3 - indices[:, 3]


def flip_through_numpy(indices):
    if indices.is_cuda:
        pytest.skip("NumPy cannot share GPU memory")
    indices.numpy()[:, 3] = 3 - indices.numpy()[:, 3]


def flip_by_replacing_data(indices):
    indices.data = torch.cat([indices[:, :3], 3 - indices[:, 3:]], 1)


@pytest.mark.parametrize("flip", [flip_through_data, flip_through_dlpack, flip_through_numpy, flip_by_replacing_data])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("key", [None, "k"])
def test_writes_without_a_version_bump_are_detected(device, flip, stride, key):
    first = sp.SubMConv3d(3, 5, 3, indice_key=key) if stride == 1 else sp.SparseConv3d(3, 5, 3, 2, 1)
    second = sp.SubMConv3d(5, 3, 3, indice_key=key).to(device)
    y = first.to(device)(make_random_input(device, shape=(7, 8, 4 * stride), rows=60))
    before = second(y).features
    flip(y.indices)
    after = second(y).features
    assert torch.equal(after, second(clone_without_cache(y)).features) and not torch.equal(after, before)
    assert torch.equal(y.dense(), clone_without_cache(y).dense())


@pytest.mark.parametrize(
    "make_alias", [lambda tensor: tensor, lambda tensor: tensor.data, lambda tensor: tensor.data[:], torch.from_dlpack]
)
def test_a_retained_alias_of_indices_is_detected(device, make_alias):
    y = sp.SparseConv3d(3, 5, 3, 2, 1).to(device)(make_random_input(device, shape=(7, 8, 8), rows=60))
    alias = make_alias(y.indices)
    for _ in range(3):
        before = y.dense()
    flip_through_data(alias)
    del alias
    assert torch.equal(y.dense(), clone_without_cache(y).dense()) and not torch.equal(y.dense(), before)


@pytest.mark.parametrize("flip", [flip_through_data, flip_through_dlpack, flip_by_replacing_data])
@pytest.mark.parametrize("strict", [False, True])
def test_a_write_to_the_constructors_indices_is_detected(device, flip, strict):
    x = make_random_input(device, shape=(7, 8, 4), rows=60)
    indices = x.indices.clone()
    y = sp.SubMConv3d(3, 5, 3).to(device)(sp.SparseConvTensor(x.features, indices, [7, 8, 4], 2, strict=strict))
    before = y.dense()
    flip(indices)
    expected_input = sp.SparseConvTensor(y.features, indices.clone(), [7, 8, 4], 2)
    del indices
    for layer in (sp.SubMConv3d(5, 3, 3), sp.SparseConv3d(5, 3, 3, 2, 1, indice_key="new")):
        assert torch.equal(layer.to(device)(y).features, layer(expected_input).features)
    assert torch.equal(y.dense(), before.flip(4))


def test_a_write_to_the_constructors_inference_tensor_is_detected(device):
    x = make_random_input(device, shape=(7, 8, 4), rows=60)
    with torch.inference_mode():
        indices = x.indices.clone()
        y = sp.SubMConv3d(3, 5, 3).to(device)(sp.SparseConvTensor(x.features, indices, [7, 8, 4], 2))
        before = y.dense()
        indices[:, 3] = 3 - indices[:, 3]
        assert torch.equal(y.dense(), before.flip(4))
        assert torch.equal(y.indices, indices)


@pytest.mark.parametrize(("is_retained", "expected_count"), [(False, 0), (True, 1)])
def test_the_constructors_indices_are_compared_only_for_a_new_key(device, is_retained, expected_count):
    if device == "cpu":
        pytest.skip("on the CPU every layer compares them")
    x = make_random_input(device)
    layers = [sp.SubMConv3d(3, 3, 3, indice_key="k") for _ in range(3)]
    model, indices = sp.SparseSequential(*layers, sp.SparseConv3d(3, 3, 3, 2, 1)).to(device), x.indices.clone()
    x = sp.SparseConvTensor(x.features, indices if is_retained else indices.clone(), x.spatial_shape, 2)
    with OperatorCounter() as counter:
        model(x)
    assert counter.counts["equal"] == expected_count


def test_outputs_of_one_cached_map_have_separate_indices(device):
    x = sp.SubMConv3d(3, 5, 3).to(device)(make_random_input(device))
    layer = sp.SparseConv3d(5, 3, 3, 2, 1).to(device)
    edited, sibling = layer(x), layer(x)
    expected = edited.indices.clone()
    edited.indices[:, 1:] *= 2
    assert torch.equal(sibling.indices, expected) and torch.equal(layer(x).indices, expected)


def test_a_write_to_the_source_array_is_detected(layers, device):
    if device == "cuda":
        pytest.skip("NumPy cannot share GPU memory")
    x = make_random_input(device, shape=(7, 8, 4))
    array = x.indices.numpy().copy()
    y = layers[0](sp.SparseConvTensor(x.features, torch.from_numpy(array), x.spatial_shape, 2))
    before = y.dense()
    array[:, 3] = 3 - array[:, 3]
    assert torch.equal(y.dense(), before.flip(4))


def test_indices_are_compared_only_while_they_are_exposed(device, layers):
    y = layers[1](sp.SparseConv3d(3, 5, 3, 2, 1).to(device)(make_random_input(device)))

    def count_comparisons():
        with OperatorCounter() as counter:
            layers[0](y)
        return counter.counts["equal"]

    assert count_comparisons() == 0
    indices = y.indices
    assert [count_comparisons(), count_comparisons()] == [1, 1]
    del indices
    assert [count_comparisons(), count_comparisons()] == [1, 0]


def test_an_edited_shape_is_revalidated(device, layers):
    y = layers[0](make_random_input(device))
    y.spatial_shape[0] = 2
    with pytest.raises(RuntimeError, match="below 2"):
        layers[1](y)


def test_editing_indices_before_backward_changes_nothing(device):
    x, model = make_random_input(device), make_network().to(device)[1][0]
    x = x.replace_feature(torch.randn(150, 5, device=device, requires_grad=True))

    def compute_gradients(edit):
        source = clone_without_cache(x)
        y = model(source)
        if edit:
            y.indices[:, 1:] *= 2
            source.indices.zero_()
        return torch.autograd.grad(y.features, (x.features, model.weight), y.features.detach())

    assert all(map(torch.equal, compute_gradients(True), compute_gradients(False)))


def test_inverse_follows_reordered_rows(device):
    y = sp.SparseConv3d(3, 5, 3, 2, 1, indice_key="k").to(device)(make_random_input(device))
    inverse = sp.SparseInverseConv3d(5, 3, 3, "k").to(device)
    reversed_input = sp.SparseConvTensor(
        y.features.flip(0), y.indices.flip(0), y.spatial_shape, 2, indice_dict=y.indice_dict
    )
    assert_close(inverse(reversed_input).features, inverse(y).features)


def test_key_rules(device):
    x = make_random_input(device)
    y = sp.SubMConv3d(3, 5, 3, indice_key="a").to(device)(x)
    assert x.indice_dict == {} and list(y.indice_dict) == ["a"] and y.find_indice_pair("a").is_subm
    z = sp.SparseConv3d(5, 3, 3, 2, 1, indice_key="b").to(device)(y)
    for layer, input, message in [
        (sp.SubMConv3d(5, 3, (1, 3, 3), indice_key="a"), y, r"'a'.*\(3, 3, 3\).*\(1, 3, 3\)"),
        (sp.SparseConv3d(5, 3, 3, indice_key="a"), y, "'a'.*only submanifold"),
        (sp.SubMConv3d(3, 5, 3, indice_key="a"), z, "'a'.*150 rows"),
        (sp.SparseInverseConv3d(3, 5, 3, "c"), z, r"\['a', 'b'\].*'c'"),
        (sp.SparseInverseConv3d(3, 5, 3, "a"), z, "'a'.*strided"),
        (sp.SparseInverseConv3d(3, 5, 2, "b"), z, r"'b'.*\[2, 2, 2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.to(device)(input)


def test_maps_are_freed_without_the_garbage_collector(device):
    x, model = make_random_input(device), make_network().to(device)
    gc.disable()
    try:
        y = model(x)
        entry = y.indice_dict["down"]
        buffers = [weakref.ref(map.parts[2]) for map in entry.source.maps.values()]
        loss = y.features.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        del y, entry
        assert buffers and all(buffer() is None for buffer in buffers)
    finally:
        gc.enable()


def test_steps_do_not_leak_memory(gpu):
    model, allocated_bytes = make_network().to(gpu), []
    for rows in (100, 150, 200, 100):
        model(make_random_input(gpu, rows=rows)).features.sum().backward()
        allocated_bytes.append(torch.cuda.memory_allocated())
    assert allocated_bytes[-1] == allocated_bytes[1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_of_used_layers_and_tensors(device, clone):
    model = make_network().to(device).eval()
    with torch.no_grad():
        x = make_random_input(device)
        expected = model(x).features
        assert torch.equal(clone(model)(x).features, expected)
        middle = model[1](model[0](x))
        assert torch.equal(sp.SparseSequential(*list(model)[2:])(clone(middle)).features, expected)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.1), nn.Tanh()])
@pytest.mark.parametrize("use_autocast", [False, True])
def test_fusion_keeps_the_result(device, activation, use_autocast):
    x, model = (
        make_random_input(device),
        sp.SparseSequential(*list(make_network()[0])[:2], activation).to(device).eval(),
    )
    with torch.autocast(device, torch.float16, enabled=use_autocast):
        unfused = model(x).features
        with torch.no_grad(), OperatorCounter() as counter:
            fused = model(x).features
    assert unfused.requires_grad and counter.counts["fused_conv"] == 1 and counter.counts["conv"] == 0
    assert_close(fused, unfused, **({"atol": 4e-3, "rtol": 2e-3} if use_autocast else {}))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.1), nn.Tanh()])
@pytest.mark.parametrize("use_autocast", [False, True])
def test_norm_after_a_pointwise_layer_is_fused(device, monkeypatch, activation, use_autocast):
    x, norm = make_random_input(device), nn.BatchNorm1d(5)
    for vector in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        nn.init.uniform_(vector, 0.2, 1)
    model = sp.SparseSequential(sp.SubMConv3d(3, 5, 1), norm, activation).to(device).eval()
    tolerance = {"atol": 4e-3, "rtol": 2e-3} if use_autocast else {}
    with torch.autocast(device, torch.float16, enabled=use_autocast):
        expected = model(x).features
        with torch.no_grad():
            with OperatorCounter():  # a mode must see torch's operators
                assert torch.equal(model(x).features, expected)
            monkeypatch.delattr(nn.functional, "batch_norm")
            assert_close(model(x).features, expected, **tolerance)


@pytest.mark.parametrize("position", range(3))
def test_hooks_still_run(device, position):
    model, calls = make_network()[0].to(device).eval(), []
    model[position].register_forward_hook(lambda *arguments: calls.append(1))
    with torch.no_grad():
        model(make_random_input(device))
    assert calls == [1]


def test_patched_layers_are_not_fused(device, monkeypatch):
    x, model = make_random_input(device), make_network()[0].to(device)
    with torch.no_grad():
        model(x)
        assert model[1].num_batches_tracked == 1
        forward, calls = sp.conv.SparseConvolution.forward, []
        monkeypatch.setattr(
            sp.conv.SparseConvolution, "forward", lambda *arguments: calls.append(1) or forward(*arguments)
        )
        model.eval()(x)
    assert calls == [1]
