"""Settings of TorchSparse's kernels. Programs may assign them, and they have no effect."""

benchmark = False
allow_tf32 = False
allow_fp16 = True
hash_rsv_ratio = 2
