//! The `hearth` program: the command line, the server's start and stop, backups, and the move to a cluster.
//!
//! The crates beneath this folder are layers. Each imports only those that follow it: `http`, `engine`, `db`, `model`.

mod backup;
mod cli;
mod logging;
mod migration;
mod server;

fn main() -> std::process::ExitCode {
    cli::main()
}
