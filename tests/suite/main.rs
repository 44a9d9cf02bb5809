//! The crate's tests, as one binary whose modules mirror `src/`. Tests that need a GPU are ignored without one.

#[macro_use]
mod support;

mod base;
#[cfg(feature = "cli")]
mod cli;
mod copy;
mod cpu;
mod engine;
mod examples;
mod graph;
mod interop;
mod io;
mod layers;
mod limits;
mod map;
mod ops;
mod runtime;
mod tensor;
mod voxelize;

child_trials!(
    base,
    #[cfg(feature = "cli")]
    cli,
    copy,
    cpu,
    engine,
    examples,
    graph,
    interop,
    io,
    layers,
    limits,
    map,
    ops,
    runtime,
    tensor,
    voxelize
);

fn main() -> std::process::ExitCode {
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), list_trials()).exit_code()
}
