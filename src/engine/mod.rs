//! Running a network: plans, arenas and CUDA graphs on a GPU, and the executor that both devices share.

mod calibration;
mod cpu;
mod executor;
mod frame;
mod inputs;
mod output;
mod plan;
mod plan_cache;
mod rows;
mod run;
mod steps;
mod training;

pub use calibration::{Calibration, LayerReport, QuantizationReport};
pub use frame::{Frame, Output, Status, Target};
pub use inputs::Inputs;
pub use plan::precompile;
pub use run::Engine;
pub use training::{ForwardArguments, GradientLocation, Gradients, Mode, Tape, Trainer, TrainerOptions};
