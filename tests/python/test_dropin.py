"""Import aliases for the packages spconv and cumm."""

from support import run_python

USES_SPCONV = """
import importlib.util, sys
assert importlib.util.find_spec("spconv") is not None
import spconv
assert float(spconv.__version__[2:]) == 3.8 and importlib.util.find_spec("spconv") is not None
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
import cumm.tensorview as tv
from cumm.tensorview.gemm import Activation
from spconv.utils import Point2VoxelCPU3d
import spconv.cppconstants, spconv.debug_utils, spconv.test_utils, spconv.tools
with spconv.utils.nullcontext(1) as value:
    assert value == 1
assert tv.gemm.Activation is Activation and not hasattr(spconv.utils, "VoxelGenerator")
assert importlib.util.find_spec("spconv.missing") is None and "torch" not in sys.modules
"""

USES_LAYERS = """
import spconv.pytorch as sp, sparsevox.pytorch
from spconv.pytorch.conv import SparseConvolution, SparseConvTensor
from spconv.pytorch.core import ConvAlgo
import spconv.pytorch.ops, spconv.pytorch.modules, spconv.pytorch.functional, spconv.pytorch.utils
assert sp is sparsevox.pytorch and sp.conv.SparseConvolution is SparseConvolution and ConvAlgo is spconv.core.ConvAlgo
assert sp.__name__ == sp.__spec__.name == "sparsevox.pytorch"
assert sp.ops.get_conv_output_size([8, 8], [3] * 3, [2] * 3, [1] * 3, [1] * 3) == [4, 4]
"""


def test_install_as_spconv():
    run_python(
        "-c",
        "import sparsevox; sparsevox.install_as_spconv(); sparsevox.install_as_spconv()" + USES_SPCONV + USES_LAYERS,
    )


def test_installing_after_importing_spconv_is_an_error():
    script = """
import sys, types, sparsevox
sys.modules["spconv"] = types.ModuleType("spconv")
try:
    sparsevox.install_as_spconv()
except RuntimeError as error:
    print(error)
"""
    assert "already been imported" in run_python("-c", script)


def test_run_covers_spawned_workers(tmp_path):
    (tmp_path / "sibling.py").write_text(USES_SPCONV)
    (tmp_path / "train.py").write_text("""
import multiprocessing, sys, sibling, spconv

def get_name():
    return spconv.__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(get_name(), pool.apply_async(get_name).get(60), *sys.argv[1:])
""")
    output = run_python("-m", "sparsevox.run", tmp_path / "train.py", "--help")
    assert output.split() == ["sparsevox.dropin", "sparsevox.dropin", "--help"]


USES_MINKOWSKI = """
import MinkowskiEngine as ME, MinkowskiEngine.MinkowskiFunctional as MEF, MinkowskiEngine.MinkowskiOps as ops
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiOps import to_sparse
assert to_sparse is ME.to_sparse
assert ME.__name__ == "sparsevox.minkowski" and MEF.relu and ops.SparseTensor is ME.SparseTensor
assert isinstance(BasicBlock(1, 1, dimension=3).conv1, ME.MinkowskiConvolution)
"""

USES_TORCHSPARSE = """
import torchsparse, torchsparse.nn.functional
from torchsparse.nn.functional.devoxelize import calc_ti_weights
from torchsparse.tensor import SparseTensor
from torchsparse.utils.collate import sparse_collate_fn
assert SparseTensor is torchsparse.SparseTensor
print(torchsparse.__version__)
"""


def test_install_as_minkowski_and_torchsparse():
    installation = "import sparsevox; sparsevox.install_as_minkowski(); sparsevox.install_as_torchsparse()"
    other_versions = """
for version in ("1.4", "2.0"):
    try:
        sparsevox.install_as_torchsparse(version)
    except (RuntimeError, ValueError) as error:
        print(error)
"""
    lines = run_python("-c", installation + USES_MINKOWSKI + USES_TORCHSPARSE + other_versions).splitlines()
    assert lines[0] == "2.1.0" and "already been imported as 2.1" in lines[1] and "expected one of" in lines[2]


def test_run_selects_the_torchsparse_version():
    output = run_python("-m", "sparsevox.run", "--torchsparse", "1.4", "-c", USES_MINKOWSKI + USES_TORCHSPARSE)
    assert output == "1.4.0\n"
