"""A compiled module follows the attributes, globals and closures that its model reads, and ignores all others."""

import dataclasses
import logging
import os
import sys
from collections import OrderedDict, UserDict, deque
from functools import partial
from operator import attrgetter, mul
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsevox.pytorch as sp
from training_support import Program, make_frame


class Settings:
    default = 2.0

    def __init__(self, **values):
        vars(self).update(values)

    @property
    def doubled(self):
        return 2 * self.scale

    def get_gain(self):
        return GAIN


@dataclasses.dataclass(slots=True)
class SlotSettings:
    scale: float
    step: int = 0


GAIN = 2.0
CONFIG = SimpleNamespace(model=Settings(scales=[2.0]))


def set_scale(value):
    value.scale = 3.0


def set_first(value):
    value[0] = 3.0


def make_cycle():
    config = {"loss": {"weights": [2.0]}}
    config["parent"] = config
    return config


# The attribute's constructor, the factor that the model reads from it, and a modification.
ATTRIBUTES = {
    "instance": (lambda: Settings(scale=2.0), lambda value: value.scale, set_scale),
    "property": (lambda: Settings(scale=2.0), lambda value: value.doubled, set_scale),
    "shadowed class attribute": (Settings, lambda value: value.default, lambda value: setattr(value, "default", 3.0)),
    "new attribute": (Settings, lambda value: getattr(value, "scale", 2.0), set_scale),
    "computed name": (lambda: Settings(scale=2.0), lambda value: getattr(value, "SCALE".lower()), set_scale),
    "attrgetter": (lambda: Settings(scale=2.0), lambda value: attrgetter("SCALE".lower())(value), set_scale),
    "vars": (lambda: Settings(scale=2.0), lambda value: sum(vars(value).values()), set_scale),
    "slots": (lambda: SlotSettings(2.0), lambda value: value.scale, set_scale),
    "astuple": (lambda: SlotSettings(2.0), lambda value: dataclasses.astuple(value)[0], set_scale),
    "namespace": (lambda: SimpleNamespace(scale=2.0), lambda value: value.scale, set_scale),
    "list": (lambda: [2.0], sum, lambda value: value.append(1.0)),
    "cycle": (make_cycle, lambda value: value["loss"]["weights"][0], lambda value: set_first(value["loss"]["weights"])),
    "UserDict": (lambda: UserDict({0: 2.0}), lambda value: value[0], set_first),
    "OrderedDict": (
        lambda: OrderedDict.fromkeys([2, 3]),
        lambda value: next(iter(value)),
        lambda value: value.move_to_end(2),
    ),
    "set": (lambda: {2}, sum, lambda value: value.add(1)),
    "deque": (lambda: deque([2.0]), sum, set_first),
    "bytearray": (lambda: bytearray([2]), sum, lambda value: value.append(1)),
    "array": (lambda: np.full(5, 2.0), torch.from_numpy, set_first),
    "object array": (
        lambda: np.array([[2.0], None], object),
        lambda value: value[0][0],
        lambda value: set_first(value[0]),
    ),
    "nested array": (
        lambda: (Settings(scales=np.ones(2)),),
        lambda value: value[0].scales[0].item(),
        lambda value: set_first(value[0].scales),
    ),
    "nested tensor": (lambda: [torch.ones(5)], lambda value: value[0], lambda value: set_first(value[0].data)),
    "strided tensor": (lambda: [torch.ones(1, 4)[:, 1]], lambda value: value[0], lambda value: set_first(value[0])),
    "partial": (lambda: partial(np.sum, [2.0]), lambda value: value().item(), lambda value: set_first(value.args[0])),
}


def assert_modification_is_followed(model, modify):
    compiled = sp.compile(model, x := make_frame("cpu"))
    original = compiled(x)
    modify()
    expected = model(x)
    assert not torch.allclose(original, expected)
    for _ in range(2):
        assert_close(compiled(x), expected)
    assert len(compiled._cache) == 2


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_change_inside_attribute_is_followed_in_training(name):
    make_value, read, modify = ATTRIBUTES[name]
    model = Program(lambda m, x: x.features * read(m.value), value=make_value()).double()
    assert_modification_is_followed(model, lambda: modify(model.value))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["scalar", "object", "class", "closure", "default", "tensor", "environment"])
def test_change_outside_model_is_followed(monkeypatch, name, is_training):
    factor, factors, tensor = 2.0, [2.0], torch.ones(5)

    def set_factor():
        nonlocal factor
        factor = 3.0

    read, modify = {
        "scalar": (Settings().get_gain, partial(monkeypatch.setitem, globals(), "GAIN", 3.0)),
        "object": (lambda: CONFIG.model.scales[0], partial(monkeypatch.setattr, CONFIG.model, "scales", [3.0])),
        "class": (lambda: Settings.default, partial(monkeypatch.setattr, Settings, "default", 3.0)),
        "closure": (lambda: factor, set_factor),
        "default": (lambda values=factors: values[0], partial(set_first, factors)),
        "tensor": (lambda: tensor, partial(set_first, tensor.numpy())),
        "environment": (lambda: int(os.getenv("TEST_GAIN", "2")), partial(monkeypatch.setenv, "TEST_GAIN", "3")),
    }[name]
    assert_modification_is_followed(Program(lambda _, x: mul(x.features, read())).double().train(is_training), modify)


def test_unread_and_equal_values_need_no_trace():
    def scale_features(m, x):
        m.logger.debug("scaling")
        return x.features * m.settings.scale * m.slots.scale * m.factors[0]

    model = Program(scale_features, settings=Settings(scale=2.0), slots=SlotSettings(2.0), factors=[2.0], losses=[])
    model.logger, model.settings.optimizer = logging.getLogger(__name__), torch.optim.Adam(model.double().parameters())
    compiled = sp.compile(model, x := make_frame("cpu"))
    for step in range(3):
        model.settings.step = model.slots.step = step
        model.losses.append(step)
        model.factors, model.settings.scale = [float("2")], float("2")
        assert_close(result := compiled(x), model(x))
        result.sum().backward()
        model.settings.optimizer.step()
    assert len(compiled._cache) == 1


def test_counter_inside_attribute_is_rejected():
    def count_calls(m, x):
        m.slots.step += 1
        return x.features * (m.slots.step < 100)

    with pytest.raises(NotImplementedError, match="'step', which each call of the model changes"):
        sp.compile(Program(count_calls, slots=SlotSettings(2.0)).double(), make_frame("cpu"))


def test_attribute_that_changes_between_calls_warns():
    model, x = Program(lambda m, x: x.features * m.slots.step, slots=SlotSettings(2.0)).double(), make_frame("cpu")
    compiled = sp.compile(model, x)
    with pytest.warns(UserWarning, match="each call traces the model again"):
        for model.slots.step in range(1, 5):
            compiled(x)


def test_tracing_preserves_trace_function_and_globals():
    names, previous = set(), sys.gettrace()
    model = Program(lambda m, x: x.features * getattr(m, "scale", 2)).double()
    sys.settrace(record_name := lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        sp.compile(model, make_frame("cpu"))
        assert sys.gettrace() is record_name
    finally:
        sys.settrace(previous)
    assert "forward" in names and "getattr" not in globals()
