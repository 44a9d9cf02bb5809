"""Converts a torch.fx graph to another representation, by calling a registered handler for each node."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import fx

# A handler's arguments: the network context, the module, function or method name, args, kwargs and the node's name.
Handler = TypeVar("Handler", bound=Callable[..., Any])
REGISTERED_NODE_HANDLERS: dict[Any, Callable[..., Any]] = {}


def register_node_handler(*names: Any) -> Callable[[Handler], Handler]:
    """Returns a decorator that registers a handler for the module classes and functions in `names`."""

    def register(handler: Handler) -> Handler:
        REGISTERED_NODE_HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def register_method_handler(name: str, tensor_classes: type | Sequence[type]) -> Callable[[Handler], Handler]:
    """Returns a decorator that registers a handler for the method `name` of `tensor_classes`."""
    classes = tensor_classes if isinstance(tensor_classes, Sequence) else [tensor_classes]
    return register_node_handler(*((cls, name) for cls in classes))


def get_node_handler(name: Any) -> Callable[..., Any]:
    if name not in REGISTERED_NODE_HANDLERS:
        raise ValueError(f"name: expected one with a handler, in {list(REGISTERED_NODE_HANDLERS)}, got {name!r}")
    return REGISTERED_NODE_HANDLERS[name]


class NetworkInterpreter(fx.Interpreter):
    """Runs the handlers of the nodes of `module` on `inputs`. With `verbose`, prints each node's result."""

    def __init__(self, network_ctx: Any, module: fx.GraphModule, inputs: Sequence[Any], verbose: bool = False) -> None:
        super().__init__(module)
        self.network_ctx, self._inputs, self._verbose, self._node_name = network_ctx, inputs, verbose, ""

    def run(self) -> tuple[Any]:  # type: ignore[override]
        """Returns the arguments of the output node: a tuple that contains the graph's result."""
        return (super().run(*self._inputs),)

    def run_node(self, n: fx.Node) -> Any:
        self._node_name = n.name
        result = super().run_node(n)
        if self._verbose:
            print(f"{n.format_node()} -> {result}")
        return result

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        handler = get_node_handler(getattr(module, "_base_class_origin", type(module)))
        return handler(self.network_ctx, module, args, kwargs, self._node_name)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return get_node_handler(target)(self.network_ctx, target, args, kwargs, self._node_name)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return get_node_handler((type(args[0]), target))(self.network_ctx, target, args, kwargs, self._node_name)
