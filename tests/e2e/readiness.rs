//! A version goes live only once its program, and a copy of it, take connections.

use crate::*;

/// The first lines of a program that opens its port.
const LISTENS: &str =
    "import os, socket, time\nlistener = socket.create_server(('127.0.0.1', int(os.environ['PORT'])))\n";

#[test]
fn a_program_that_crashes_after_opening_its_port_is_refused() {
    let program = format!("{LISTENS}time.sleep(4)\nos.environ['DATABASE_URL']");
    started().deploy_files("", &[("main.py", &program)]).failure(1, "KeyError: 'DATABASE_URL'");
}

#[test]
fn a_program_that_holds_on_to_an_empty_connection_is_ready() {
    let program = format!("{LISTENS}held = []\nwhile True: held.append(listener.accept())");
    assert!(started().deploy_files("", &[("main.py", &program)]).success().contains("is at version 1"));
}

#[test]
fn a_deploy_whose_trial_copy_dies_is_refused() {
    // The program exits as soon as it finds itself in another sandbox.
    let program = format!(
        "{LISTENS}identity = lambda: open('/run/hearth/sandbox-id').read()\nfirst = identity()\n\
         while listener.accept()[0].close() is None and identity() == first: pass\nos._exit(3)"
    );
    let deployed = started().deploy_files("", &[("main.py", &program)]);
    deployed.failure(1, "in a trial copy of its snapshot, the program exited with code 3");
}
