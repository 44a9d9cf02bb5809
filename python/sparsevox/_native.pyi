from collections.abc import Sequence
from os import PathLike
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

__version__: str
SITES_BUFFER_COUNT: int
MAP_BUFFER_COUNT: int
BACKWARD_BUFFER_COUNT: int

def register_operators() -> None: ...
def add_nvrtc_directory(directory: str | PathLike[str]) -> None: ...
def compute_output_shape(shape: Sequence[int], geometry: Any) -> list[int]: ...
def precompile_layers(
    device: int, layers: Sequence[tuple[Any, bool, str, tuple[int, int], int]], gradients: bool
) -> None: ...
def batch_norm(
    features: Tensor, scale: Tensor | None, shift: Tensor | None, settings: Any, /
) -> tuple[Tensor, Tensor] | None: ...
def batch_norm_gradient(
    gradient: Tensor, features: Tensor, statistics: Tensor, relu: bool, /
) -> tuple[Tensor, Tensor, Tensor] | None: ...
def run_command(arguments: Sequence[str]) -> int: ...
def read_points(path: str | PathLike[str], columns: int | None) -> tuple[NDArray[Any], list[str]]: ...

class Fence:
    capture_id: int | None
    stream: int
    def __init__(self, device: int) -> None: ...
    def get_other_stream(self) -> tuple[int, int | None] | None: ...
    def synchronize(self) -> None: ...
    def order_current_stream(self, owner: object) -> None: ...

class BackwardMap:
    def get_buffers(self) -> list[Tensor]: ...

class Sites:
    def has_coordinates(self, indices: Tensor) -> bool | None: ...
    @staticmethod
    def build(indices: Tensor, batch: int, shape: Sequence[int], strict: bool) -> tuple[list[Tensor], Sites] | None: ...
    @staticmethod
    def from_parts(parts: list[Tensor]) -> Sites | None: ...
    def build_map(
        self, geometry: Any, row_bytes: int
    ) -> tuple[tuple[list[Tensor], KernelMap], tuple[tuple[list[Tensor], Sites], list[int]] | None] | None: ...
    def build_inverse_map(
        self, forward_input: Sites, geometry: Any, row_bytes: int
    ) -> tuple[list[Tensor], KernelMap] | None: ...

class KernelMap:
    @staticmethod
    def from_parts(parts: list[Tensor]) -> KernelMap | None: ...
    def build_backward(self) -> BackwardMap | None: ...
    def conv(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: int,
        is_autocast: bool,
        epilogue: Any = None,
        /,
    ) -> Tensor | None: ...
    def compute_conv_gradients(
        self,
        backward: BackwardMap,
        gradient: Tensor,
        features: Tensor,
        weight: Tensor,
        groups: int,
        needs_grad: Sequence[bool],
        /,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None] | None: ...

class Engine:
    handle: int
    device: str
    dtype: str
    channels: int
    shape: list[int]
    outputs: list[tuple[str, bool, list[int], str | None]]
    def __init__(self, graph: str, arrays: dict[str, NDArray[Any]], device: str) -> None: ...
    @staticmethod
    def load(path: str | PathLike[str], device: str | None) -> Engine: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    def to_graph(self) -> tuple[str, dict[str, NDArray[Any]]]: ...
    def memory(self) -> int: ...
    def run(self, rows: NDArray[Any], coords: NDArray[Any] | None, batch: int) -> list[NDArray[Any]]: ...

class Grid:
    shape: list[int]
    minimum: list[float]
    def __init__(self, voxel_size: Sequence[float], point_range: Sequence[float]) -> None: ...
    @staticmethod
    def around(voxel_size: Sequence[float], points: NDArray[Any]) -> Grid: ...
    def voxelize(
        self,
        points: NDArray[Any],
        max_points: int | None,
        max_voxels: int | None,
        features: str,
        batch_index: int | None,
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], int]: ...
    def voxelize_dynamic(
        self, points: NDArray[Any], reduce: str, batch_index: int | None
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any], int]: ...
