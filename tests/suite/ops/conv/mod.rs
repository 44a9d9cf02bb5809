//! Convolution.

mod concurrency;
mod grouped;
mod instruction_sets;
mod padded;
mod tf32;
mod tiling;
mod ungrouped;
mod wide_layers;
mod zero_features;

child_trials!(concurrency, grouped, instruction_sets, padded, tf32, tiling, ungrouped, wide_layers, zero_features);
