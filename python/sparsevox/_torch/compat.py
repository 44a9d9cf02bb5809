"""Every private name of torch that the package or its native module uses.

Each has a fallback, which is slower but correct, or else raises an `ImportError` that names it. Layers call these
objects directly, so none is wrapped in a Python function.
"""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

_REQUIRED = object()


def _resolve(name: str, fallback: Any = _REQUIRED) -> Any:
    """Returns the object at `module:attribute`, or `fallback` if this version of torch has none."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        if fallback is _REQUIRED:
            message = f"sparsevox requires {name.replace(':', '.')}, which torch {torch.__version__} does not have"
            raise ImportError(f"{message}: upgrade sparsevox, or install an older torch") from error
        return fallback


def _make_getter(class_name: str, name: str) -> Callable[[Any], Any]:
    """Returns a getter of the required attribute `name` of instances of `torch.<class_name>`."""
    _resolve(f"torch:{class_name}.{name}")
    return attrgetter(name)


def _return_true() -> bool:
    return True


# Modes and transforms. A missing probe reports that its mode is active, which selects the general path.

is_any_autocast_enabled: Callable[[], bool] = _resolve("torch._C:_is_any_autocast_enabled", _return_true)
is_transforming: Callable[[], bool] = _resolve("torch._C:_are_functorch_transforms_active", _return_true)
is_jit_tracing: Callable[[], bool] = _resolve("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
DisableTorchFunction = _resolve("torch._C:DisableTorchFunction")
DisableTorchFunctionSubclass = _resolve("torch._C:DisableTorchFunctionSubclass")
TorchDispatchMode = _resolve("torch.utils._python_dispatch:TorchDispatchMode")


class EagerDispatchMode(TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Autograd.

BelowAutograd = _resolve("torch._C:_AutoDispatchBelowAutograd", nullcontext)
is_graph_retained: Callable[[], bool] = _resolve("torch._C:_autograd._get_current_graph_task_keep_graph", _return_true)
# Without it, `compile` takes a region under `no_grad` for a custom autograd function, and rejects it.
is_forward_grad_enabled: Callable[[], bool] = _resolve("torch._C:_is_fwd_grad_enabled", lambda: False)
DUAL_LEVEL_ATTRIBUTE = (forward_ad, "_current_level")
# The nesting level of forward-mode differentiation, which is negative outside any level.
get_dual_level: Callable[[], int] = partial(getattr, *DUAL_LEVEL_ATTRIBUTE, 0)


# Increments the version of each tensor in a sequence.
increment_versions: Callable[[Sequence[Tensor]], None] = _resolve("torch._C:_increment_version", increment_version)


def get_raw_apply(function: Any) -> Callable[..., Tensor]:
    """Returns `function.apply` without torch's Python wrappers around both passes, which only `torch.func` needs."""
    apply: Callable[..., Tensor] = function.apply
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward
        apply = super(torch.autograd.Function, function).apply
    return apply


# The native module reads these, and `DUAL_LEVEL_ATTRIBUTE`. If one fails, it falls back to the operators.

MODE_PROBES = (
    _resolve("torch._C:_len_torch_dispatch_stack", _return_true),
    _resolve("torch._C:_is_torch_function_mode_enabled", _return_true),
    is_transforming,
    is_jit_tracing,
)
has_storage = _resolve("torch._C:_has_storage", lambda _: False)
ADDRESS_ATTRIBUTE = "_cdata"

# Tensors.

VERSION_ATTRIBUTE = "_version"
get_version: Callable[[Tensor], int] = _make_getter("Tensor", VERSION_ATTRIBUTE)
FakeTensor = _resolve("torch._subclasses:FakeTensor")
make_wrapper_subclass = _resolve("torch:Tensor._make_wrapper_subclass")
assert_async = _resolve("torch:_assert_async")
tree_flatten = _resolve("torch.utils._pytree:tree_flatten")
tree_unflatten = _resolve("torch.utils._pytree:tree_unflatten")
# A fallback count equals no other count, so no tensor appears to have a single owner.
get_tensor_use_count = _resolve("torch:Tensor._use_count", lambda _: object())
get_storage_use_count = _resolve("torch._C:_storage_Use_Count", lambda _: object())
get_storage_address = _make_getter("UntypedStorage", ADDRESS_ATTRIBUTE)

# Tracing and compilation.

# The `__module__` of the objects in `torch.ops.sparsevox`.
OPERATOR_MODULE = torch.ops.sparsevox.conv.__module__
# The signature of an operator's overload.
get_schema: Callable[[Any], Any] = attrgetter("_schema")
# Where `Module.compile` stores a closure over the module. A module without it is unaffected.
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"
# `Module.__call__`, unless torch.fx has patched it. The fallback differs from every method.
UNPATCHED_MODULE_CALL = _resolve("torch.nn:Module._wrapped_call_impl", None)
is_fx_symbolic_tracing: Callable[[], bool] = _resolve("torch.fx._symbolic_trace:is_fx_symbolic_tracing", _return_true)


def allows_dynamic_output_shapes() -> bool:
    """Whether the current trace accepts operators whose output shapes depend on data. False runs layers eagerly."""
    try:
        context = _resolve("torch._guards:TracingContext", None).try_get()
        return bool(context.fake_mode.shape_env.allow_dynamic_output_shape_ops)
    except AttributeError:
        return False


# Modules. `Module.__getattr__` takes as long as a small kernel, so these read a module's dicts first.

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_GLOBAL_HOOKS = [_resolve(f"torch.nn.modules.module:_global_{kind}", None) for kind in _HOOK_KINDS]
_global_forward_hooks, _global_forward_pre_hooks, _global_backward_hooks, _global_backward_pre_hooks = _GLOBAL_HOOKS
# If a kind of hook cannot be inspected, every module counts as hooked, so none is fused.
if None in _GLOBAL_HOOKS or not all(hasattr(nn.Module(), f"_{kind}") for kind in _HOOK_KINDS):
    _global_forward_hooks = True


def has_no_forward_hooks(module: nn.Module) -> bool:
    """Whether `module` has neither a forward hook nor a `forward` of its own."""
    hooks = _global_forward_hooks or _global_forward_pre_hooks or module._forward_hooks or module._forward_pre_hooks
    return not hooks and "forward" not in module.__dict__


def has_no_hooks(module: nn.Module) -> bool:
    """Like `has_no_forward_hooks`, and for backward hooks too."""
    if _global_forward_hooks or _global_forward_pre_hooks or _global_backward_hooks or _global_backward_pre_hooks:
        return False
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in module.__dict__


def get_hook_dicts(module: nn.Module) -> list[dict[int, Any]]:
    """The hooks that a call of `module` runs, of each kind."""
    return [getattr(module, f"_{kind}") for kind in _HOOK_KINDS]


def get_global_hook_dicts() -> list[dict[int, Any]]:
    return [hooks for hooks in _GLOBAL_HOOKS if hooks is not None]


MEMBER_ATTRIBUTES = ("_parameters", "_buffers", "_modules")
# A module's dicts of parameters, buffers and children.
get_member_dicts: Callable[[nn.Module], tuple[dict[str, Any], ...]] = attrgetter(*MEMBER_ATTRIBUTES)


def get_weight_and_bias(module: Any) -> tuple[Any, Any]:
    try:
        parameters = module._parameters
        return parameters["weight"], parameters["bias"]
    except (AttributeError, KeyError):
        return module.weight, module.bias


def get_kernel_and_bias(module: Any) -> tuple[Any, Any]:
    try:
        parameters = module._parameters
        return parameters["kernel"], parameters["bias"]
    except (AttributeError, KeyError):
        return module.kernel, module.bias


def get_submodule(module: Any, name: str) -> Any:
    try:
        return module._modules[name]
    except (AttributeError, KeyError):
        return getattr(module, name)


def get_running_statistics(norm: Any) -> tuple[Any, Any, Any]:
    """Returns a batch norm's running mean, running variance and batch count."""
    try:
        buffers = norm._buffers
        return buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    except (AttributeError, KeyError):
        return norm.running_mean, norm.running_var, getattr(norm, "num_batches_tracked", None)
