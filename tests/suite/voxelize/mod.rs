//! The voxelizers.

mod dynamic;
mod grid;
mod hard;

child_trials!(dynamic, grid, hard);
