"""A compiled module returns what its model returns for every later call, or raises."""

import copy
import math
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import sparsevox.pytorch as sp
from compile_support import save_and_load
from sparsevox.pytorch.functional import prune
from support import make_network, make_random_input


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = sp.SubMConv3d(3, 3, 3), function
        self.heads = nn.ModuleDict({name: nn.Linear(3, 2) for name in "ab"})
        self.eval()

    def forward(self, x, *arguments, **keywords):
        return self.function(self, x, self.conv(x).features, *arguments, **keywords)


def assert_matches_eager(compiled, model, *arguments, **keywords):
    with torch.no_grad():
        assert_close(compiled(*arguments, **keywords), model(*arguments, **keywords), equal_nan=True)


def select_by_repr(model, x, y, value):
    return y * sum(repr(value).encode())


GUARD_CASES = {
    "key": (lambda m, x, y, name: m.heads[name](y), ["a", "b"]),
    "divisor": (lambda m, x, y, value: y / value, [1.0, 2.0, torch.tensor(3.0), torch.tensor(4.0)]),
    "scalar": (select_by_repr, [1, True, 1.0, 0.0, -0.0, math.nan, [1], (1,), [True]]),
    "array": (select_by_repr, [np.ones(1), np.ones(1, np.float32), np.float32(1), np.float64(1), [1.0]]),
    "row_count": (lambda m, x, y, boxes: y if boxes.shape[0] > 0 else -y, [torch.ones(0, 7), torch.ones(2, 7)]),
    "width": (lambda m, x, y, boxes: y * boxes.shape[1], [torch.ones(2, 7), torch.ones(2, 9)]),
    "loop": (lambda m, x, y, boxes: y * sum(1 for _ in boxes), [torch.ones(2, 7), torch.ones(3, 7)]),
    "list": (lambda m, x, y, labels: y * len(labels.tolist()), [torch.arange(0), torch.arange(2), torch.arange(3)]),
    "size_list": (lambda m, x, y, sizes: y * sizes[0] if sizes[1] > 2 else y, [[2, 3], [4, 3], [4, 2], (4.0, 5)]),
    "dict_length": (lambda m, x, y, options: y * len(options), [{}, {"a": 1}, {"a": 1, "b": 2}]),
}


@pytest.mark.parametrize("name", GUARD_CASES)
def test_changed_arguments_are_retraced(name):
    function, values = GUARD_CASES[name]
    model, x = Model(function), make_random_input("cpu")
    for ordered_values in (values, values[::-1]):
        compiled = sp.compile(model, x, ordered_values[0])
        for value in ordered_values:
            assert_matches_eager(compiled, model, x, value)


def test_alternating_arguments_are_traced_once():
    calls, x = [], make_random_input("cpu")
    model = Model(lambda m, x, y, scale=1, shift=0, unused=0: calls.append(None) or y * scale + shift)
    compiled = sp.compile(model, x, scale=2)
    cases = [{"scale": 2}, {"shift": 2}, {"shift": 3, "scale": 2}, {"unused": math.nan}, {}]
    for keywords in cases:
        assert_matches_eager(compiled, model, x, **keywords)
    calls.clear()
    for keywords in cases:
        compiled(x, **copy.deepcopy(keywords))
    assert not calls


def test_autocast_is_that_of_the_call(device):
    model, x = Model(lambda m, x, y: y).to(device), make_random_input(device)
    compiled = sp.compile(model, x)
    with torch.autocast(device, torch.bfloat16):
        assert compiled(x).dtype == torch.bfloat16
    assert_matches_eager(compiled, model, x)


def test_branches_for_empty_tensors_are_taken(device, tmp_path):
    def count_kept_rows(model, x, y):
        kept = prune(x.replace_feature(y), x.features[:, 0] > 0).features
        return y * (2 if kept.shape[0] else 3)

    x, empty = make_random_input(device), make_random_input(device, rows=0)
    for function in (count_kept_rows, lambda m, x, y: y if x.features.shape[0] != 0 else None):
        model = Model(function).to(device)
        compiled = sp.compile(model, empty)
        for frame in (x, empty, x.replace_feature(-x.features.abs())):
            assert_matches_eager(compiled, model, frame)
        with pytest.raises(ValueError, match="empty tensor"):
            compiled.save(tmp_path / "model")
    sp.compile(Model(lambda m, x, y: y.relu() if y.shape[0] else y).to(device), x).save(tmp_path / "model")


def count_calls(model, x, y):
    model.call_count = getattr(model, "call_count", 0) + 1
    return y * model.call_count


def add_previous_result(model, x, y):
    previous, model.previous = getattr(model, "previous", y), y
    return y + previous


def add_previous_sums(model, x, y):
    batch, previous = x.indices[:, 0], getattr(model, "sums", torch.zeros(2, 3))
    model.sums = torch.zeros(2, 3)
    model.sums.index_add_(0, batch, y)
    return y + previous.sum()


def negate_first_result(model, x, y):
    is_first, model.has_run = not hasattr(model, "has_run"), True
    return (-y if is_first else y).view(len(y), -1)


UNSUPPORTED_CASES = [
    ("from call to call", lambda m, x, y, *_: negate_first_result(m, x, y)),
    ("from call to call", lambda m, x, y, *_: add_previous_sums(m, x, y)),
    ("`randn`", lambda m, x, y, *_: y + torch.randn(3)),
    ("`rand`", lambda m, x, y, *_: y if torch.rand(()) < 2 else -y),
    ("random numbers", lambda m, x, y, *_: y * random.random()),
    ("random numbers", lambda m, x, y, *_: y * np.random.default_rng().random()),
    ("from call to call", lambda m, x, y, *_: count_calls(m, x, y)),
    ("earlier call", lambda m, x, y, *_: add_previous_result(m, x, y)),
    ("into an argument", lambda m, x, y, *_: y + x.features.relu_()),
    ("modifying an argument", lambda m, x, y, boxes, names: names.append("a") or y),
    ("number of rows", lambda m, x, y, boxes, _: y if boxes.shape[0] == y.shape[0] else -y),
    ("number of rows", lambda m, x, y, boxes, _: y[: boxes.shape[0]]),
    ("padding along the axis of the rows", lambda m, x, y, *_: nn.functional.pad(y, (0, 0, 0, 1 << 20))),
    ("another dtype", lambda m, x, y, *_: x.dense().view(torch.int32)),
]


@pytest.mark.parametrize(("message", "function"), UNSUPPORTED_CASES)
def test_values_that_cannot_be_guarded_are_rejected(message, function):
    with pytest.raises(NotImplementedError, match=message):
        sp.compile(Model(function), make_random_input("cpu"), torch.ones(2, 7), [])


def test_results_that_the_model_separates_share_no_memory():
    model = Model(lambda m, x, y: (y, y.clone(), x.features.clone(), torch.ones(2), np.ones(2)))
    x = make_random_input("cpu")
    compiled, original = sp.compile(model, x), x.features.clone()
    results = compiled(x)
    for result in results[1:]:
        result *= 0
    assert results[0].any() and torch.equal(x.features, original)
    assert_matches_eager(compiled, model, x)


def test_threads_with_different_batch_sizes_get_their_own_results(device):
    model = Model(lambda m, x, y: (x.replace_feature(y / x.batch_size)).dense()).to(device)
    frames = [make_random_input(device, (2, 2, 2), 4, batch_size) for batch_size in (1, 2, 3)]
    compiled, barrier = sp.compile(model, frames[0]), threading.Barrier(len(frames))

    def run_frames(x):
        barrier.wait()
        return [compiled(x) for _ in range(30)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(frames)) as executor:
            results = list(executor.map(run_frames, frames))
    finally:
        sys.setswitchinterval(interval)
    for x, result in zip(frames, results, strict=True):
        assert_close(result, [model(x).detach()] * len(result))


def test_modules_and_engines_can_be_copied_and_pickled(device):
    x, other = (
        make_random_input(device, dtype=torch.bfloat16),
        make_random_input(device, (5, 6, 7), dtype=torch.bfloat16),
    )
    compiled = sp.compile(make_network().to(device, torch.bfloat16).eval(), x)
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        for frame in (x, other):
            assert torch.equal(duplicate(compiled)(frame).features, compiled(frame).features)
        result = duplicate(compiled.engine)(x.features, x.indices, 2)["output"]
        assert torch.equal(result.features, compiled(x).features)


DTYPES = (torch.float32, torch.float64, torch.float16)


def assign(a, index, value):
    a[:, index] = value
    return a


# Each applies to `[rows, 3]` features and to `[batch, 3, height, width]` maps.
OPERATIONS = [
    *(lambda a, b, c, name=name: getattr(a, name)(c) for name in ("add", "sub", "mul", "div", "__rsub__")),
    *(lambda a, b, c, name=name: getattr(a, name)(c) for name in ("add_", "sub_", "mul_", "div_", "clamp_min")),
    *(lambda a, b, c, name=name: getattr(a, name)(b) for name in ("add", "sub", "mul", "add_", "mul_", "type_as")),
    *(lambda a, b, c, name=name: getattr(a, name)(b) for name in ("maximum", "copy_", "expand_as", "logical_xor")),
    *(lambda a, b, c, name=name: getattr(a, name)() for name in ("relu", "relu_", "sigmoid", "neg_", "clone")),
    *(lambda a, b, c, name=name: getattr(a, name)() for name in ("contiguous", "detach", "double", "float", "half")),
    *(lambda a, b, c, name=name: getattr(a, name)() for name in ("tanh_", "abs", "square", "cos", "zero_")),
    *(lambda a, b, c, name=name: getattr(a, name)(1) for name in ("softmax", "flip", "unsqueeze", "flatten")),
    *(lambda a, b, c, name=name: getattr(a, name)(1, keepdim=True) for name in ("sum", "mean", "amax", "any")),
    lambda a, b, c: a.to(a.dtype, copy=True),
    lambda a, b, c: torch.add(a, b, alpha=-2),
    lambda a, b, c: torch.sub(c, a, alpha=3),
    lambda a, b, c: functional.leaky_relu(a, 0.25, inplace=True),
    lambda a, b, c: functional.dropout(a, training=False),
    lambda a, b, c: functional.gelu(a),
    lambda a, b, c: functional.silu(a, inplace=True),
    lambda a, b, c: functional.normalize(a + 3),
    lambda a, b, c: functional.linear(a.movedim(1, -1), torch.eye(3).roll(1, 0).to(a.dtype)).movedim(-1, 1),
    lambda a, b, c: torch.cat([a, b], 1)[:, 1:4],
    lambda a, b, c: torch.stack([a, b], 1).transpose(1, 2).reshape(len(a), -1, *a.shape[2:])[:, ::2],
    lambda a, b, c: torch.where(a > 0.123, b, c),
    lambda a, b, c: torch.full_like(a, 2),
    lambda a, b, c: a.chunk(3, 1)[1].mul_(2),
    lambda a, b, c: assign(a, slice(1, 3), b[:, :2].clone()),
    lambda a, b, c: assign(a, [2, 0], 0.25),
    lambda a, b, c: a[:, [2, 0, 0]],
    lambda a, b, c: a.cumsum(1),
    lambda a, b, c: a[:, :],
    lambda a, b, c: a[:, 0],
    lambda a, b, c: a.reshape(-1, 1),
    lambda a, b, c: a.transpose(0, -1).contiguous().transpose(0, -1),
    lambda a, b, c: a > 0.123,
    lambda a, b, c: (a > 0.123).long() * 3 - 1,
    lambda a, b, c: (a > 0.123) | ~(b < 0.321),
]
MAP_OPERATIONS = [
    lambda a, b, c: functional.conv2d(a, torch.linspace(-0.2, 0.2, 81).view(3, 3, 3, 3).to(a.dtype), padding=1),
    lambda a, b, c: functional.max_pool2d(a, 3, 1, 1),
    lambda a, b, c: functional.interpolate(functional.avg_pool2d(a, 2), scale_factor=2),
    lambda a, b, c: functional.pad(a[..., 1:], (0, 1), value=0.5),
    lambda a, b, c: a.mT,
    lambda a, b, c: a.roll((1, 1), (1, 2)),
    lambda a, b, c: functional.pixel_shuffle(functional.pixel_unshuffle(a, 2).flip(1), 2),
    lambda a, b, c: a.mean((2, 3), keepdim=True),
    lambda a, b, c: a.permute(0, 2, 3, 1).reshape(len(a), -1, 3).mul_(2),
    lambda a, b, c: a.contiguous(memory_format=torch.channels_last),
]


def create_random_program(generator, is_dense):
    constants = [2, True, -0.5, *(torch.full(shape, 1.5, dtype=dtype) for dtype in DTYPES for shape in ((), (3,)))]
    operations = OPERATIONS + MAP_OPERATIONS * 3 * is_dense
    steps = [
        (generator.choice(operations), *generator.choices(range(1, 4), k=2), generator.choice(constants))
        for _ in range(generator.randint(1, 5))
    ]

    def run_program(model, x, y):
        values = [x.features, y.clone(), y]
        if is_dense:
            values = [x.replace_feature(each).dense().amax(2) for each in values]
        for operation, first, second, constant in steps:
            constant = constant.view(3, 1, 1) if is_dense and getattr(constant, "ndim", 0) else constant
            values.append(operation(values[-first], values[-second], constant))
        return values

    return run_program


@pytest.mark.parametrize(("is_dense", "program_count"), [(False, 200), (True, 100)])
def test_random_programs_match_eager_or_are_rejected(tmp_path, is_dense, program_count):
    generator, accepted_count, x = random.Random(0), 0, make_random_input("cpu", (2, 4, 4), rows=20)
    for index in range(program_count):
        model = Model(create_random_program(generator, is_dense))
        try:
            with torch.no_grad():
                expected = model(x.replace_feature(x.features.clone()))
        except (RuntimeError, TypeError, IndexError, ValueError):
            continue
        try:
            compiled = sp.compile(model, make_random_input("cpu", (2, 4, 4), rows=2))
        except NotImplementedError:
            continue
        accepted_count += 1
        # The engine rounds once after fused steps, and the model after each operation.
        tolerance = 1e-2 if any(value.dtype == torch.float16 for value in expected) else 1e-5
        options = {"rtol": tolerance, "atol": tolerance, "msg": lambda text, i=index: f"{i}: {text}"}
        assert_close(compiled(x), expected, **options)
        try:
            engine = save_and_load(compiled, tmp_path)
        except ValueError as error:
            assert "cannot reproduce" in str(error)
        else:
            assert_close(list(engine(x.features, x.indices, 2).values()), expected, **options)
    assert accepted_count > program_count // 2
