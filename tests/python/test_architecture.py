"""The direction of the package's imports, and the confinement of torch's private names to `_torch/compat.py`."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import sparsevox.ops
from sparsevox import _native
from sparsevox._torch.geometry import Geometry, infer_output_shape
from support import run_python

PACKAGE = Path(sparsevox.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}
# Each module or directory imports only from those before it.
LAYERS = [
    *("_native", "_nvrtc", "_install", "points", "_torch", "ops", "detection", "engine"),
    *("dropin", "_tensor", "_lattice", "_trace", "pytorch", "mmcv", "minkowski", "torchsparse"),
    *("_startup", "run", "__main__", "__init__"),
]
# Documented by the standard library, or part of spconv's API.
FOREIGN_ATTRIBUTES = {"_getframe", "_make", "_replace", "_base_class_origin"}
OPERATOR_NAMES = {name.removeprefix("sparsevox::") for name in torch._C._dispatch_get_all_op_names()}


def list_imports(tree, package):
    """Yields the absolute name of every import, including those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def list_defined_attributes(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def find_private_torch_names(source, own_attributes):
    """Returns private imports from torch, and private attributes of other objects that the package does not define."""
    tree = ast.parse(source)
    imports = [name.split(".") for name in list_imports(tree, "sparsevox.a.b.c")]
    names = [".".join(parts) for parts in imports if parts[0] == "torch" and any(map(is_private, parts))]
    allowed = own_attributes | FOREIGN_ATTRIBUTES | OPERATOR_NAMES
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, attribute = node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, attribute = node.args[0], getattr(node.args[1], "value", None)
        else:
            continue
        is_inherited = ast.unparse(owner) in ("self", "super()")
        if isinstance(attribute, str) and is_private(attribute) and not is_inherited and attribute not in allowed:
            names.append(ast.unparse(node))
    return names


def test_imports_point_one_way():
    violations = []
    for name, path in SOURCES.items():
        parts = Path(name).with_suffix("").parts
        allowed = LAYERS[: LAYERS.index(parts[0]) + 1]
        for target in list_imports(ast.parse(path.read_text()), ".".join(("sparsevox", *parts[:-1]))):
            package, _, module = target.partition(".")
            if package == "sparsevox" and module.partition(".")[0] not in allowed:
                violations.append((name, target))
    assert violations == []


def test_private_torch_names_are_confined_to_compat():
    sources = {name: path.read_text() for name, path in SOURCES.items() if name != "_torch/compat.py"}
    own_attributes = {name for source in sources.values() for name in list_defined_attributes(ast.parse(source))}
    found = {name: find_private_torch_names(source, own_attributes) for name, source in sources.items()}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["import torch._C", "from torch import _C", "torch._C.f()", "x._version", "getattr(x, '_cdata')"]
)
def test_private_torch_names_are_found(source):
    assert find_private_torch_names(source, set())


def test_the_native_module_names_no_private_python_attribute():
    for path in (Path(__file__).parents[2] / "bindings/python/src").rglob("*.rs"):
        assert re.findall(r'"(?:torch\.)?_(?!_|Z)\w+"', path.read_text()) == [], path


# Hides the names from `compat` alone, since torch itself needs them.
WITHOUT_PRIVATE_NAMES = """
import pkgutil, sys, torch
resolve_name = pkgutil.resolve_name

def resolve_unless_hidden(name):
    if any(pattern in name for pattern in sys.argv[2:]):
        raise AttributeError(name)
    return resolve_name(name)

pkgutil.resolve_name = resolve_unless_hidden
sys.path.insert(0, sys.argv[1])
try:
    from support import make_network, make_random_input
except ImportError as error:
    sys.exit(print(error))
torch.manual_seed(0)
model, x = make_network().double(), make_random_input("cpu", dtype=torch.float64)
model(x).features.square().sum().backward()
with torch.no_grad():
    print(model.eval()(x).features.norm().item(), model[0][0].weight.grad.norm().item())
"""


def test_missing_private_names_fall_back_or_raise():
    def run_without(*names):
        return run_python("-c", WITHOUT_PRIVATE_NAMES, Path(__file__).parent, *names)

    optional_names = ["torch._C:_", "_use_count", "_global_", "_wrapped_call_impl", "torch.fx", "torch._guards"]
    expected = list(map(float, run_without().split()))
    assert list(map(float, run_without(*optional_names).split())) == pytest.approx(expected, rel=1e-12)
    assert "requires torch.Tensor._version, which torch" in run_without("_version")


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed"])
def test_symbolic_output_shapes_match_the_native_ones(kind):
    geometry = Geometry(kind, (3, 1, 5), (2, 1, 3), (1, 0, 2), (2, 1, 1), (int(kind == "transposed"), 0, 0))
    for size in range(4, 12):
        assert infer_output_shape([size] * 3, geometry) == _native.compute_output_shape([size] * 3, geometry)
