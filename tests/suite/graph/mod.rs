//! Network construction and model files.

mod builder;
mod model_file;

child_trials!(builder, model_file);
