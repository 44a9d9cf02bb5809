//! The trainer.

mod fixtures;
mod gradients;
mod passes;
mod statistics;
mod weights;

child_trials!(gradients, passes, statistics, weights);
