"""Properties of the native library."""

# Every build supports CUDA: kernels are compiled at run time.
CPU_ONLY_BUILD = False
