//! Serves the routes that run commands in a sandbox, and that control the commands while they run.

mod exec;
mod follower;
mod output;
mod processes;

use self::exec::{CommandResult, ExecRequest, Terminal};
pub use self::exec::{CommandSpec, resolve_program};
use self::output::FinishedCommand;
use self::processes::{AttachQuery, Process, Signal, StdinQuery};
use super::operation::Operation;
use super::output::NDJSON;
use super::paging::List;

pub fn operations() -> Vec<Operation> {
    use self::processes::{attach, kill, list, resize, signal, write_stdin};
    vec![
        Operation::new("POST /sandboxes/{id}/exec", exec::exec, "Runs a command in a sandbox.")
            .takes::<ExecRequest>()
            .returns::<CommandResult>()
            .returns_bytes(NDJSON),
        Operation::new("GET /sandboxes/{id}/processes", list, "Lists a sandbox's commands.").returns::<List<Process>>(),
        Operation::new("GET /sandboxes/{id}/processes/{pid}", attach, "Follows a command's output until it ends.")
            .query::<AttachQuery>()
            .returns::<FinishedCommand>()
            .returns_bytes(NDJSON),
        Operation::new("DELETE /sandboxes/{id}/processes/{pid}", kill, "Kills a command."),
        Operation::new("POST /sandboxes/{id}/processes/{pid}/stdin", write_stdin, "Writes to a command's stdin.")
            .query::<StdinQuery>()
            .takes_bytes(),
        Operation::new("POST /sandboxes/{id}/processes/{pid}/signal", signal, "Sends a signal to a command.")
            .takes::<Signal>(),
        Operation::new("POST /sandboxes/{id}/processes/{pid}/resize", resize, "Resizes a command's terminal.")
            .takes::<Terminal>(),
    ]
}
