//! Training: a forward pass that saves what its gradients need, and reverse mode over its steps.

mod arguments;
mod backward;
mod exact;
mod external;
mod forward;
mod gradients;
mod program;
mod retention;
mod scheduler;
mod tape;
mod trainer;
mod weights;

pub use arguments::{ForwardArguments, Mode, TrainerOptions};
pub(super) use backward::LeafGradients;
pub(super) use external::ExternalTensors;
pub use gradients::{GradientLocation, Gradients};
pub(super) use program::TrainingProgram;
pub(super) use scheduler::TrainingScheduler;
pub use tape::Tape;
pub use trainer::Trainer;
