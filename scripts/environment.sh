# Sourced by the other scripts, from the repository's root. Sets up .venv with torch, which provides libtorch for tch
# and NVRTC for the kernels, and with the Python tools.
[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet --requirement scripts/requirements.txt
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
export LIBTORCH_USE_PYTORCH=1 LD_LIBRARY_PATH="$packages/torch/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export SPARSEVOX_NVRTC_DIR="$packages/nvidia/cu13/lib"
