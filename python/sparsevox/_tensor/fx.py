"""Makes a class traceable by torch.fx, without the per-call cost of `torch.fx.ProxyableClassMeta`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate

from .._torch.compat import is_fx_symbolic_tracing


def record_construction(instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """If an argument is a `Proxy`, records the constructor call, converts `instance` to its proxy and returns True.

    `__init__` cannot return another object, so the conversion assigns the class of `instance`.
    """
    proxies: list[Proxy] = []

    def convert_argument(value: Any) -> Any:
        if isinstance(value, Proxy):
            proxies.append(value)
        return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value

    arguments: Any = map_aggregate((args, kwargs), convert_argument)
    if not proxies:
        return False
    proxy = proxies[0].tracer.create_proxy("call_function", type(instance), *arguments)
    instance.__dict__, instance.__class__ = vars(proxy), type(proxy)
    return True


def make_traceable(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wraps an `__init__` with `record_construction`."""

    @wraps(constructor)
    def initialize(instance: Any, *args: Any, **kwargs: Any) -> None:
        if not (is_fx_symbolic_tracing() and record_construction(instance, args, kwargs)):
            constructor(instance, *args, **kwargs)

    return initialize


def record_constant(tracer: Any, value: object) -> Node:
    """Stores `value` on the traced module, and returns the node that reads it."""
    name = tracer.get_fresh_qualname("_sparse_constant")
    setattr(tracer.root, name, value)
    node: Node = tracer.create_node("get_attr", name, (), {})
    return node
