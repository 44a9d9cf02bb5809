// An operand tile of `mma.sync` in shared memory, with 64 or 128 bytes along K.
#pragma once
#include "ptx/mma.cuh"

// Rows of 16-byte units. NOTE: the XOR swizzle puts the 8 rows of an `ldmatrix` matrix in different banks.
template <int NumRows, int UnitsPerRow = 8>
struct SharedTile {
    static_assert(UnitsPerRow == 4 || UnitsPerRow == 8, "one or two rows must span all banks");

    using Unit = Vector<Fragment, 2>;
    Unit units[NumRows][UnitsPerRow];

    DEVICE static int swizzle_unit(int row, int unit) { return unit ^ u32(row) % 8 * UnitsPerRow / 8; }

    DEVICE Unit& get_unit(int row, int unit) { return units[row][swizzle_unit(row, unit)]; }

    // Returns the address from which this lane loads bytes [32 * k, 32 * k + 32) of the 16 rows from `first_row`. In a
    // tile that is aligned to a row, it is the address for `k` = 0 with `32 * k` XORed into it.
    template <bool IsOperandA>
    DEVICE const void* get_fragment_address(int first_row, int k) {
        if constexpr (sizeof(Element) == 8) {
            // NOTE: `ldmatrix` distributes 4 bytes to each lane, which would split an f64.
            const int lane = get_lane_index();
            return &get_unit(first_row + lane / 4, 2 * k + lane / 2 % 2)[lane % 2];
        } else {
            return get_ldmatrix_row<IsOperandA>([&](int row_half, int k_half, int matrix_row) {
                return &units[first_row + 8 * row_half + matrix_row][swizzle_unit(matrix_row, 2 * k + k_half)];
            });
        }
    }

    template <bool IsOperandA>
    DEVICE static Vector<Fragment, 2> load_fragments(const void* address) {
        if constexpr (sizeof(Element) == 8) {
            const Fragment* fragments = static_cast<const Fragment*>(address);
            return {{fragments[0], fragments[8 * sizeof(units[0]) / sizeof(Fragment)]}};
        } else {
            return ldmatrix_fragments<IsOperandA, false>(address);
        }
    }

    template <bool IsOperandA>
    DEVICE Vector<Fragment, 2> load_fragments(int first_row, int k) {
        return load_fragments<IsOperandA>(get_fragment_address<IsOperandA>(first_row, k));
    }
};
