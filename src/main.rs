//! The `sparsevox` command.

fn main() -> std::process::ExitCode {
    sparsevox::cli::run(std::env::args_os()).into()
}
