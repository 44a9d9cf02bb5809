"""A model that is compiled in training mode, in the ways that training loops use it."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsevox.pytorch as sp
from support import compute_relative_error, make_network
from training_support import (
    Program,
    assert_steps_match,
    compile_with_reference,
    compute_loss,
    get_gradients,
    make_frame,
    make_parameter,
    run_step,
)


@pytest.fixture
def modules(device):
    return compile_with_reference(make_network(), device)


def make_dropout_model(probability=0.25):
    return Program(lambda m, x: m.dropout(m.norm(x.features)), norm=nn.BatchNorm1d(5), dropout=nn.Dropout(probability))


def test_optimizer_steps_match_eager_model(device, modules):
    assert type(modules[0]) is sp.Trainable
    assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)
    optimizers = [torch.optim.SGD(module.parameters(), 0.01) for module in modules]
    for rows, batch, duplicates in ((60, 2, 0), (200, 2, 0), (20, 1, 0), (50, 2, 6), (0, 2, 0), (40, 2, 0)):
        assert_steps_match(*modules, make_frame(device, rows, batch=batch, duplicates=duplicates))
        for optimizer in optimizers:
            optimizer.step()


def test_frame_beyond_capacity_updates_statistics_once(device, modules):
    for rows in (40, 2000, 40):
        assert_steps_match(*modules, make_frame(device, rows, batch=20))


def test_gradcheck(device):
    model, x = make_network().to(device, torch.float64), make_frame(device, 25, requires_grad=True)
    compiled, parameters = sp.compile(model, x), dict(model.named_parameters())

    def compute_features(features, *values):
        frame = sp.SparseConvTensor(features, x.indices, x.spatial_shape, x.batch_size)
        return torch.func.functional_call(compiled, dict(zip(parameters, values, strict=True)), frame).features

    assert torch.autograd.gradcheck(compute_features, (x.features, *parameters.values()), fast_mode=True)


def test_repeated_runs_are_bitwise_equal(device):
    model, x = make_network().to(device), make_frame(device, 200, torch.float32, requires_grad=True)
    compiled, state, steps = sp.compile(model, x), copy.deepcopy(model.state_dict()), []
    for _ in range(20):
        compiled.load_state_dict(state)
        steps.append(run_step(compiled, x))
        assert_close(steps[-1], steps[0], rtol=0, atol=0)


def test_memory_stays_constant(device, modules):
    gc.collect()  # the tensors of earlier tests must not be freed during the measurement
    compiled, sizes = modules[0], []
    for step in range(60):
        compute_loss(compiled(make_frame(device, 200 - step * 37 % 150))).backward()
        compiled.zero_grad()
        compiled(make_frame(device))  # a forward pass without a backward pass
        sizes.append((compiled.memory(), torch.cuda.memory_allocated() if device == "cuda" else 0))
    assert set(sizes[5:]) == {sizes[5]}
    assert len(compiled._cache) == 1


def measure_peak_bytes(model, x):
    """Returns the most memory that a float16 step allocates from torch."""
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.float16):
            features = model(x).features
        features.backward(features.detach())
        del features
        model.zero_grad()
    return torch.cuda.max_memory_allocated() - initial_bytes


def test_blocks_without_batch_norms_need_no_more_memory_than_eager(gpu):
    def run_blocks(module, x):
        x = module.widen(x)
        for conv, mlp in zip(module.convs, module.mlps, strict=True):
            y = conv(x)
            x = y.replace_feature(x.features + mlp(y.features))
        return x

    gc.collect()
    convs = nn.ModuleList(sp.SubMConv3d(64, 64, 3, indice_key="stem") for _ in range(6))
    mlps = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in convs
    )
    model = Program(run_blocks, widen=sp.SubMConv3d(5, 64, 3, indice_key="stem"), convs=convs, mlps=mlps).cuda()
    x = sp.SparseConvTensor.from_dense(torch.randn(1, 40, 50, 50, 3, device="cuda"))
    compiled = sp.compile(model, x)
    assert measure_peak_bytes(compiled, x) + compiled.memory() <= measure_peak_bytes(model, x)


def test_backward_pass_frees_tape(device, modules, monkeypatch):
    from sparsevox._trace import training_trace

    buffers = []

    class TrackedBuffer(training_trace._TapeBuffer):
        def __init__(self, data):
            super().__init__(data)
            buffers.append(weakref.ref(self))

    monkeypatch.setattr(training_trace, "_TapeBuffer", TrackedBuffer)
    compiled, x = modules[0], make_frame(device)
    loss = compute_loss(compiled(x))
    assert buffers[0]() is not None
    loss.backward()
    assert buffers[0]() is None
    loss = compute_loss(checkpoint(compiled, x, use_reentrant=False))
    assert [buffer() for buffer in buffers] == [None, None]


def test_follows_train_and_eval(device, modules):
    for mode in (False, True, False, True):
        for module in modules:
            assert nn.Sequential(module).train(mode)[0].training == mode
            with torch.no_grad():
                for parameter in module.parameters():
                    parameter.mul_(1.1)
        assert_steps_match(*modules, make_frame(device))
    assert len(modules[0]._cache) == 2


def test_module_compiled_in_eval_mode_keeps_its_copy(device):
    model, x = make_network().to(device, torch.float64).eval(), make_frame(device)
    compiled = sp.compile(model, x)
    expected = compiled(x).features
    nn.init.zeros_(model.train()[4].weight)
    assert torch.equal(compiled.train()(x).features, expected)
    assert not list(compiled.parameters())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, modules, context):
    for mode in (True, False):
        with context():
            assert_steps_match(*(module.train(mode) for module in modules), make_frame(device))
    assert_steps_match(*modules, make_frame(device))


def test_frozen_parameters_and_norms(device, modules):
    changes = [lambda m: m[0].requires_grad_(False), lambda m: m[1][1].eval(), lambda m: m.requires_grad_(False)]
    for change in [*changes, lambda m: m[3][0].requires_grad_(True)]:
        change(modules[0]._model)
        change(modules[1])
        assert_steps_match(*modules, make_frame(device))
    assert_steps_match(*modules, make_frame(device, requires_grad=True))


def test_changed_model_is_followed(device, modules):
    def replace_parameter(model):
        model[0][0].weight = nn.Parameter(model[0][0].weight.detach() * 2)

    def replace_data(model):
        model[1][0].weight.data = model[1][0].weight.data.transpose(0, 1).contiguous().transpose(0, 1) + 1

    def tie_weights(model):
        model[2][0].weight = model[0][0].weight

    def set_momentum(model):
        model[0][1].momentum, model[1][1].momentum = 0.5, None

    def replace_module(model):
        model[0].add_module("2", nn.Tanh())

    for change in (replace_parameter, replace_data, tie_weights, set_momentum, replace_module):
        change(modules[0]._model)
        change(modules[1])
        for _ in range(2):
            assert_steps_match(*modules, make_frame(device))


def test_moved_model_is_followed(device):
    model = Program(lambda _, x: x)
    modules = compile_with_reference(model, "cpu", dtype=torch.float32)
    assert_steps_match(*(module.to(device, torch.float64) for module in modules), make_frame(device))


def test_accumulation_and_two_forward_passes(device, modules):
    frames = [make_frame(device, rows) for rows in (60, 90, 30)]
    for module in modules:
        (compute_loss(module(frames[0])) * compute_loss(module(frames[1]))).backward()
        loss = compute_loss(module(frames[2]))
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert_close(*map(get_gradients, modules))
    assert_close(*(module.state_dict() for module in modules))


def test_unused_outputs(device):
    def compute_results(m, x):
        return m.used(x.features), (m.unused(x.features) * 0).log(), m.norm(x.features).detach()

    model = Program(compute_results, used=nn.Linear(5, 3), unused=nn.Linear(5, 3), norm=nn.BatchNorm1d(5))
    modules, x = compile_with_reference(model, device), make_frame(device)
    for module in modules:
        module(x)[0].sum().backward()
    assert_close(*map(get_gradients, modules))
    assert model.unused.weight.grad is None


def test_results_may_be_modified(device):
    model = Program(lambda _, x: (x.features.sigmoid(), x.features.sigmoid()))
    (compiled, reference), x = compile_with_reference(model, device), make_frame(device)
    compute_loss([each.mul_(2) for each in compiled(x)]).backward()
    compute_loss([each * 2 for each in reference(x)]).backward()
    assert_close(get_gradients(compiled), get_gradients(reference))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_gradient_scaler(device, dtype):
    compiled, reference = compile_with_reference(make_network(bias=False), device, dtype=torch.float32)
    x, gradients = make_frame(device, 200, torch.float32), []
    for module, is_enabled in ((compiled, True), (reference, True), (copy.deepcopy(reference), False)):
        scaler, optimizer = torch.amp.GradScaler(device, 64), torch.optim.SGD(module.parameters(), 0)
        with torch.autocast(device, dtype, enabled=is_enabled):
            features = module(x).features
        assert features.dtype == (dtype if is_enabled else torch.float32)
        scaler.scale(features.float().square().mean()).backward()
        scaler.step(optimizer)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in module.parameters()]))
    compiled_error, eager_error = (compute_relative_error(each, gradients[2]) for each in gradients[:2])
    assert compiled_error < 3 * eager_error
    assert_close(compiled.state_dict(), reference.state_dict(), rtol=0, atol=torch.finfo(dtype).eps)
    # The engine casts the weights, so only the two views of the last one remain for torch.
    assert len(compiled._cache[0]._program._steps) == 2


def test_overflow_reaches_gradient_scaler(device):
    compiled, _ = compile_with_reference(make_network(), device, dtype=torch.float32)
    scaler, optimizer = torch.amp.GradScaler(device, 2.0**40), torch.optim.SGD(compiled.parameters(), 1)
    with torch.autocast(device, torch.float16):
        loss = compiled(make_frame(device, dtype=torch.float32)).features.float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert all(parameter.isfinite().all() for parameter in compiled.parameters())


def test_dropout(device):
    (compiled, reference), x = compile_with_reference(make_dropout_model(), device), make_frame(device, 200)
    torch.manual_seed(1)
    actual = run_step(compiled, x)
    is_kept = actual["results"]["output"] != 0
    assert is_kept.double().mean().item() == pytest.approx(0.75, abs=0.05)
    reference.dropout.forward = lambda features: features * is_kept / 0.75
    assert_close(actual, run_step(reference, x))
    assert not torch.equal(compiled(x) != 0, is_kept)
    torch.manual_seed(1)
    assert torch.equal(compiled(x) != 0, is_kept)
    assert compiled.eval()(x).all()


def test_each_dropout_has_its_own_mask(device):
    def compute_results(_, x):
        maps = x.dense().flatten(1, 2) + 1
        row_mask = x.features.new_empty(x.features.shape[0], 1).bernoulli_(0.8)
        return functional.dropout(x.features), functional.dropout(x.features), functional.dropout2d(maps), row_mask

    compiled, _ = compile_with_reference(Program(compute_results), device)
    first, second, maps, row_mask = compiled(make_frame(device, 200))
    assert not torch.equal(first, second)
    assert set((maps != 0).double().mean((2, 3)).flatten().tolist()) == {0, 1}
    assert set(row_mask.flatten().tolist()) == {0, 1}
    assert row_mask.mean().item() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_around_compiled_module(device, use_reentrant):
    (compiled, _), x = compile_with_reference(make_dropout_model(), device), make_frame(device, requires_grad=True)

    def compute_features(features):
        return compiled(x.replace_feature(features))

    gradients = []
    for function in (compute_features, lambda each: checkpoint(compute_features, each, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        compiled.zero_grad()
        compute_loss(function(x.features)).backward()
        gradients.append(get_gradients(compiled))
    assert_close(*gradients)


def test_state_dict_has_names_of_model(device, modules):
    compiled, reference = modules
    assert list(dict(compiled.named_parameters())) == list(dict(reference.named_parameters()))
    state = make_network().state_dict()
    compiled.load_state_dict(state)
    reference.load_state_dict(state)
    assert_steps_match(*modules, make_frame(device))
    parent = nn.ModuleDict({"backbone": compiled})
    parent.load_state_dict({f"backbone.{name}": tensor for name, tensor in state.items()})
    assert_close(compiled.state_dict(), state, check_device=False, check_dtype=False)
    assert list(parent.state_dict()) == [f"backbone.{name}" for name in state]


def test_copies_are_independent(device, modules):
    file = io.BytesIO()
    torch.save(modules[0], file)
    for duplicate in (copy.deepcopy(modules[0]), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_steps_match(duplicate, copy.deepcopy(modules[1]), make_frame(device))
    assert_steps_match(*modules, make_frame(device))


def test_module_may_be_compiled_again(device, modules):
    parents, x = [sp.SparseSequential(module, nn.Tanh()) for module in modules], make_frame(device)
    assert_steps_match(sp.compile(parents[0], x), parents[1], x)
    for compiled, reference in (modules, parents):
        assert_close(sp.compile(compiled.eval(), x)(x).features, reference.eval()(x).features)
    with pytest.raises(NotImplementedError, match="a module that was compiled in eval mode"):
        sp.compile(sp.SparseSequential(sp.compile(modules[1], x)), x)


def test_deleted_module_releases_model():
    model = make_network().double()
    model.trainers = [sp.compile(model, make_frame("cpu"))]
    reference = weakref.ref(model[0][0].weight)
    del model
    gc.collect()
    assert reference() is None


def test_branch_on_empty_tensor_updates_statistics_once(device):
    def compute_result(m, x, threshold):
        kept = m.norm(x.features)[x.features[:, 0] > threshold[:, 0]]
        return kept * 2 if kept.shape[0] else x.features

    model, x = Program(compute_result, norm=nn.BatchNorm1d(5)), make_frame(device)
    modules = compile_with_reference(model, device, x, x.features)
    for threshold in (0, 100):
        assert_steps_match(*modules, x, torch.full_like(x.features, threshold))


@pytest.mark.parametrize("requires_grad", [True, False])
def test_modified_parameter_is_rejected(device, modules, requires_grad):
    weight = modules[0]._model[1][0].weight.requires_grad_(requires_grad)
    loss = compute_loss(modules[0](make_frame(device)))
    nn.init.zeros_(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_second_derivatives_are_rejected(device, modules):
    x = make_frame(device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(modules[0](x).features.sum(), x.features, create_graph=True)


def test_transforms_and_copying_hooks_are_rejected(device, modules):
    compiled, x = modules[0].eval(), make_frame(device)

    def compute_sum(features):
        return compiled(x.replace_feature(features)).features.sum()

    with pytest.raises(RuntimeError, match=r"functorch|TensorWrapper"):
        torch.func.grad(compute_sum)(x.features)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="a compiled module"):
        compute_sum(forward_ad.make_dual(x.features, x.features))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        loss = compute_sum(x.features)
    with pytest.raises(RuntimeError, match="a hook that copies saved tensors"):
        loss.backward()


def test_invalid_frames_change_no_statistic(device, modules):
    x = make_frame(device)
    x.indices[0, 1] = 100
    for frame in (x, make_frame(device, 1)):
        with pytest.raises((RuntimeError, ValueError), match=r"100|row"):
            modules[0](frame)
    assert_steps_match(*modules, make_frame(device))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_hooks_are_rejected(kind):
    (compiled, reference), x = compile_with_reference(make_network(), "cpu"), make_frame("cpu")
    with (
        getattr(compiled.get_submodule("1.1"), f"register_{kind}")(lambda *_: None),
        pytest.raises(NotImplementedError, match=r"module '1\.1' has a forward or backward hook"),
    ):
        compiled(x)
    with (
        getattr(nn.modules.module, f"register_module_{kind}")(lambda *_: None),
        pytest.raises(NotImplementedError, match="global module hook"),
    ):
        compiled.forward(x)
    assert_steps_match(compiled, reference, x)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def write_under_no_grad(_, x):
    with torch.no_grad():
        x.features.clamp_(-1, 1)
    return x


def replace_buffer(m, x):
    m.norm.running_mean = m.norm.running_mean + 1
    return x


def replace_parameter_data(m, x):
    m.scale.data = torch.ones(5)
    return x


FOREIGN_PARAMETER = make_parameter()
UNSUPPORTED = {
    "custom autograd function": lambda m, x: ReverseGradient.apply(x.features),
    "autograd function": lambda m, x: x.features * ReverseGradient.apply(m.scale),
    "`CheckpointFunction`": lambda m, x: checkpoint(torch.sin, x.features, use_reentrant=True),
    "`register_hook`": lambda m, x: (x.features.register_hook(print), x)[1],
    "under `no_grad`": write_under_no_grad,
    "through `detach`": lambda m, x: (x.features.data.mul_(2), x),
    "`clamp_` into a parameter": lambda m, x: x.features * m.scale.data.clamp_(0, 1),
    "setting `data`": replace_parameter_data,
    "incrementing a buffer": lambda m, x: (m.norm.num_batches_tracked.add_(1), x)[1],
    "'norm.running_mean', which each call": replace_buffer,
    "'stored', which each call": lambda m, x: setattr(m, "stored", {"x": x}) or x,
    "'count', which each call": lambda m, x: setattr(m, "count", getattr(m, "count", 0) + 1) or x,
    "values of a parameter": lambda m, x: x.features * m.scale.tolist()[0],
    "reading the values": lambda m, x: x.features * m.scale[0].item(),
    "other than an argument or a parameter": lambda m, x: x.features * FOREIGN_PARAMETER,
    "that the same call updates": lambda m, x: m.norm(x.features) + m.norm.running_mean,
    "statistics over a channel axis": lambda m, x: (m.norm(torch.stack([x.features] * 2, 2)), x)[1],
    "random operation": lambda m, x: x.features + torch.randn_like(x.features),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_unsupported_model_is_rejected_and_unchanged(message):
    model = Program(UNSUPPORTED[message], scale=make_parameter(5), norm=nn.BatchNorm1d(5)).double()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(NotImplementedError, match=message):
        sp.compile(model, make_frame("cpu"))
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_voxelizer_is_rejected():
    with pytest.raises(ValueError, match="voxelizer: expected None for a model in training mode"):
        sp.compile(make_network(), make_frame("cpu"), voxelizer=object())
