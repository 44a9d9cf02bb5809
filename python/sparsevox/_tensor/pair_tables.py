"""Converts pair lists to the tables and tap masks of spconv's implicit GEMM."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..dropin.core import ConvAlgo

_WORD_BITS = 32


class PairTables(NamedTuple):
    """The results of `ops.get_indice_pairs_implicit_gemm` after the output indices and the pair counts."""

    pair_fwd: Tensor
    pair_bwd: Tensor
    pair_mask_fwd_splits: list[Tensor]
    pair_mask_bwd_splits: list[Tensor]
    mask_argsort_fwd_splits: list[Tensor]
    mask_argsort_bwd_splits: list[Tensor]
    masks: list[NDArray[np.uint32]]


def build_table(keys: Tensor, values: Tensor, row_count: int) -> Tensor:
    """Returns `[taps, row_count]`: for each tap and row, the minimum of the `values` whose key is that row, or -1."""
    table = values.new_full((len(keys), 1 + row_count), -1)
    return table.scatter_reduce(1, keys.long() + 1, values, "amin", include_self=False)[:, 1:].contiguous()


def _build_tap_masks(table: Tensor, split_masks: list[int], sort: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Returns, for each split, the rows' `[rows, words]` tap masks in sorted order, and the sorting permutation."""
    shifts = torch.arange(_WORD_BITS, device=table.device)[:, None]
    words = [(taps.long() << shifts[: len(taps)]).sum(0) for taps in (table >= 0).split(_WORD_BITS)]
    tap_masks, permutations = [], []
    for split_mask in split_masks:
        permutation = torch.arange(table.shape[1], device=table.device)
        for word in reversed(words) if sort else ():
            permutation = permutation[(word[permutation] & split_mask).argsort(stable=True)]
        tap_masks.append(torch.stack(words, 1)[permutation].int())
        permutations.append(permutation.int())
    return tap_masks, permutations


def build_pair_tables(
    pairs: Tensor, input_count: int, output_count: int, subm: bool, algo: ConvAlgo | None, sort: bool = True
) -> PairTables:
    """Converts `[2, taps, rows]` pairs. As in spconv, a submanifold layer has no backward masks."""
    tap_count, split_masks = pairs.shape[1], [(1 << _WORD_BITS) - 1]
    if algo is ConvAlgo.MaskSplitImplicitGemm and tap_count <= _WORD_BITS:
        low_taps = (1 << (tap_count + 1) // 2) - 1
        split_masks = [low_taps, (1 << tap_count) - 1 - low_taps]
    forward, backward = build_table(pairs[1], pairs[0], output_count), build_table(pairs[0], pairs[1], input_count)
    forward_masks, forward_order = _build_tap_masks(forward, split_masks, sort)
    backward_masks, backward_order = ([], []) if subm else _build_tap_masks(backward, split_masks, sort)
    masks = [np.array([mask], np.uint32) for mask in split_masks]
    return PairTables(forward, backward, forward_masks, backward_masks, forward_order, backward_order, masks)
