//! The constants that kernels and their launchers share. Every compilation receives all of them as `-D` options.

macro_rules! define_shared_constants {
    ($($(#[$attribute:meta])* $name:ident = $value:literal;)+) => {
        $($(#[$attribute])* pub(crate) const $name: usize = $value;)+

        pub(super) const SHARED_CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name)),+];
    };
}

define_shared_constants! {
    /// The maximum number of spatial axes.
    MAX_DIMS = 4;
    /// The maximum depth of a coordinate index.
    MAX_INDEX_LEVELS = 12;
    /// The nodes at the end of a coordinate index's buffer, which let a lookup check only the start of a run.
    INDEX_PADDING_NODES = 5;
    /// The maximum number of leaves per thread of `map/decode_coords.cu`.
    DECODE_MAX_LEAVES_PER_THREAD = 8;
    /// The maximum number of axes of a copy: those of a tensor, and one for the units of an element.
    MAX_COPY_RANK = 9;
    /// The width of the key by which a neighbor table's rows are sorted.
    SORT_KEY_BITS = 24;
    /// The slots per block when a neighbor table is built.
    TABLE_BLOCK_ROWS = 64;
    /// The entries of one tap per warp when a neighbor table is compacted into pairs.
    TABLE_SEGMENT_SIZE = 512;
    /// The maximum number of tiles in a schedule. With more tiles, a round-robin assignment is balanced enough.
    MAX_SCHEDULE_TILES = 4096;
    /// The slots per tile of an implicit GEMM.
    CONV_TILE_ROWS = 128;
    /// The maximum number of phases in one launch of `conv2d/pack_weight.cu`.
    MAX_PACKED_PHASES = 64;
    /// The positions per thread of `conv2d/direct.cu`.
    DIRECT_POSITIONS_PER_THREAD = 4;
    /// The maximum number of tiles per block in `conv/sm90_weight_gradient_table.cu`.
    TABLE_GRADIENT_MAX_TILES = 512;
    /// The minimum number of pairs in a split of a weight gradient.
    MIN_PAIRS_PER_SPLIT = 64;
    /// The items per block of a grid-wide prefix sum.
    SCAN_TILE_SIZE = 4096;
    /// The key bits per pass of the radix sort.
    RADIX_BITS = 8;
    /// The warps per block of the radix sort.
    SORT_WARPS = 32;
    /// The base-2 logarithm of the arity of a segmented reduction's tree.
    TREE_ARITY_BITS = 5;
    /// The source rows that a scatter bucket holds in its header.
    BUCKET_INLINE_CAPACITY = 3;
    /// The buckets that one thread reduces.
    BUCKET_ROWS_PER_THREAD = 4;
    /// The units that one thread of a gather copies.
    GATHER_UNITS_PER_THREAD = 4;
    /// The maximum number of terms of an elementwise expression.
    MAX_TERMS = 192;
    /// The maximum number of operands of an elementwise expression.
    MAX_OPERANDS = 9;
    /// The elements that one thread of a cast converts.
    CAST_VECTOR_SIZE = 4;
    /// The elements that one thread of `quantize/quantize_features.cu` converts.
    QUANTIZE_VECTOR_SIZE = 8;
    /// The side of a tile in `elementwise/cast_transpose.cu`.
    CAST_TILE_SIZE = 32;
    /// The maximum number of tensors in one launch of `elementwise/convert_tensors.cu`. They must fit in 4 KiB.
    MAX_CONVERSIONS = 42;
    /// The maximum rank of a tensor in `elementwise/convert_tensors.cu`.
    MAX_CONVERSION_RANK = 5;
    /// The side of a tile in `elementwise/convert_tensors.cu`.
    CONVERSION_TILE_SIZE = 64;
    /// The side of a tile in `copy/transpose.cu`.
    TRANSPOSE_TILE_SIZE = 64;
    /// The maximum number of classes of a detection head.
    MAX_DETECTION_CLASSES = 64;
    /// The maximum number of tasks of a centre head. Their maps must fit in the 4 KiB of a kernel's parameters.
    MAX_CENTER_TASKS = 12;
    /// The maximum number of anchors in one cell of an anchor head.
    MAX_CELL_ANCHORS = 64;
    /// The maximum number of boxes in one NMS.
    MAX_NMS_BOXES = 65536;
    /// The side of a tile in `detection/iou_matrix.cu`.
    IOU_TILE_SIZE = 32;
    /// The side of a tile in `detection/mark_overlaps.cu`.
    NMS_TILE_SIZE = 64;
    /// The candidates per block of `detection/rank_candidates.cu`.
    NMS_RANK_SLOTS = 32;
    /// The 32-bit mask words of the boxes that one round of greedy NMS decides.
    NMS_ROUND_WORDS = 32;
    /// The 32-bit elements of an NMS `Candidate`.
    NMS_CANDIDATE_LEN = 12;
    /// The 32-bit elements of an NMS `RankedBox`.
    NMS_RANKED_BOX_LEN = 8;
    /// The keys per block of the radix select.
    SELECT_TILE_SIZE = 2048;
    /// The bins of the radix select's last digit.
    SELECT_LAST_BINS = 1024;
    /// The `u32` elements of the radix select's `SelectState`.
    SELECT_STATE_LEN = 6148;
    /// The threads per block of a batch norm.
    BATCH_NORM_THREADS = 512;
    /// The rows of the statistics that a batch norm saves for its gradient.
    BATCH_NORM_SAVED_ROWS = 4;
    /// With fewer rows per thread, another chunk of a batch norm costs more than it saves: every block merges all
    /// chunks.
    BATCH_NORM_MIN_ROWS_PER_THREAD = 4;
    /// The maximum number of layers in one launch of `batch_norm/update_running.cu`. They must fit in 4 KiB.
    MAX_RUNNING_UPDATES = 63;
    /// The `POOL_MODE` of the first step of an average pool's gradient. Lower modes are those of `Reduce`.
    POOL_DIVIDE_BY_COUNT = 3;
    /// The `POOL_MODE` of a max pool's gradient.
    POOL_MAX_GRADIENT = 4;
    /// The `POOL_MODE` of a max pool's gradient that only the first of tied inputs receives.
    POOL_ARGMAX_GRADIENT = 5;
    /// The `FEATURE_MODE` that writes no features. Lower modes are those of `Features`.
    VOXELIZE_NO_FEATURES = 3;
    /// The `u32` elements of an engine's `FrameState`.
    FRAME_STATE_LEN = 5;
    /// The `u32` elements of one level's `LevelCounters`.
    LEVEL_COUNTERS_LEN = 3;
    /// The values per launch of `engine/write_values.cu`.
    MAX_WRITTEN_VALUES = 64;
}
