"""Lists the public names and parameters of the installed spconv that sparsevox lacks, one per line.

usage: python list_spconv_names.py
"""

import ast
import dis
import importlib
import importlib.util
import inspect
import warnings
from pathlib import Path

from sparsevox._install import resolve_alias


def is_public(name):
    return not name.startswith("_") or name in ("__init__", "__call__", "__add__", "__iadd__", "__radd__", "__len__")


def list_modules():
    """Yields the name and source path of each spconv module, without importing it."""
    root = Path(importlib.util.find_spec("spconv").origin).parent
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), path


def list_definitions(body, is_package):
    """Yields the names that statements define. The imports of a package from spconv are its re-exports."""
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (target.id for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.ImportFrom) and is_package and (node.level or node.module.startswith("spconv")):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Try) or (isinstance(node, ast.If) and "__main__" not in ast.unparse(node.test)):
            yield from list_definitions(node.body + node.orelse, is_package)


def list_members(cls, package):
    """Returns the members and instance attributes that `cls` gets from its bases in `package`."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith(package):
            names |= {*vars(base), *inspect.get_annotations(base)}
            constructor = vars(base).get("__init__")
            if inspect.isfunction(constructor):
                instructions = dis.get_instructions(constructor)
                names |= {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
    return names


def compare_parameters(path, expected, actual):
    """Yields `path(parameter)` for each parameter that is absent, at another position, or without its default."""
    expected, actual = (inspect.signature(function).parameters for function in (expected, actual))
    for index, (name, parameter) in enumerate(expected.items()):
        if name in ("self", "ctx") or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if list(actual)[index : index + 1] != [name] or (
            parameter.default is not parameter.empty and actual[name].default is parameter.empty
        ):
            yield f"{path}({name})"


def compare_objects(path, expected, actual):
    if inspect.isfunction(expected):
        yield from compare_parameters(path, expected, actual)
    elif inspect.isclass(expected):
        available = list_members(actual, "") | set(dir(actual))
        for name in sorted(filter(is_public, list_members(expected, "spconv"))):
            if name not in available:
                yield f"{path}.{name}"
            elif inspect.isfunction(method := getattr(expected, name, None)):
                yield from compare_parameters(f"{path}.{name}", method, getattr(actual, name))


def list_missing_names():
    for module_name, source in list_modules():
        try:
            actual = importlib.import_module(resolve_alias(module_name))
        except ModuleNotFoundError:
            yield module_name
            continue
        expected = importlib.import_module(module_name)
        definitions = list_definitions(ast.parse(source.read_text()).body, source.stem == "__init__")
        for name in sorted(filter(is_public, set(definitions))):
            if not hasattr(actual, name):
                yield f"{module_name}.{name}"
            else:
                yield from compare_objects(
                    f"{module_name}.{name}", getattr(expected, name, None), getattr(actual, name)
                )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(*list_missing_names(), sep="\n")
