//! The inference engine and the trainer.

mod calibration;
mod concurrency;
mod dense;
mod frames;
mod indexing;
mod inputs;
mod mlp;
mod outputs;
mod precompile;
mod prune_union;
mod quantization;
mod training;

child_trials!(
    calibration,
    concurrency,
    dense,
    frames,
    indexing,
    inputs,
    mlp,
    outputs,
    precompile,
    prune_union,
    quantization,
    training
);
