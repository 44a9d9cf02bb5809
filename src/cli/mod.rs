//! The `sparsevox` command, which both cargo and the Python package install.

mod boxes;
mod dropped;
mod import;
mod info;
mod precompile;
mod quantize;
mod run;
mod scans;
mod voxelize;

use std::{
    ffi::OsString,
    io::{self, Write},
};

use clap::Parser;

/// Sparse convolution for point clouds.
#[derive(Parser)]
#[command(name = "sparsevox", version)]
enum Command {
    /// Show the devices, driver, NVRTC and kernel cache, and what is missing.
    Info,
    Voxelize(voxelize::Voxelize),
    Run(run::Run),
    Quantize(quantize::Quantize),
    Precompile(precompile::Precompile),
    Import(import::Import),
}

type CommandResult = Result<(), Box<dyn std::error::Error>>;

/// Runs the command line `arguments`, of which the first is the program's name. Returns the exit status: 1 if the
/// command failed, and 2 for a usage error.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let mut stdout = io::stdout().lock();
    let result = match Command::try_parse_from(arguments) {
        Ok(Command::Info) => info::print_info(&mut stdout),
        Ok(Command::Voxelize(command)) => command.run(&mut stdout),
        Ok(Command::Run(command)) => command.run(&mut stdout),
        Ok(Command::Quantize(command)) => command.run(&mut stdout),
        Ok(Command::Precompile(command)) => command.run(&mut stdout),
        Ok(Command::Import(command)) => command.run(&mut stdout),
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let Err(error) = result else { return 0 };
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "error: {error}");
    }
    1
}
