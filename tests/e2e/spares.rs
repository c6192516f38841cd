//! Spares are gVisor sandboxes that are created ahead of their restore.

use std::fs;

use hearth_harness::processes::Process;
use hearth_harness::{Shared, eventually};
use rustix::process::Signal;

use crate::*;

/// Settings with which every request needs a restore.
const COLD: &str = "isolation = 'request'\npool.warm = 0";

/// Waits until the server has one spare, and returns the name of its folder.
fn await_spare(server: &Server) -> String {
    eventually(|| server.spares(), |spares| spares.len() == 1).remove(0)
}

fn processes_of(server: &Server, spare: &str) -> Vec<Process> {
    server.strays().into_iter().filter(|process| process.arguments.contains(spare)).collect()
}

/// What was seen, in this order, as a session took a spare, the next spare was killed, and the server crashed.
struct Spares {
    files_of_session: Value,
    session_runs_in_spare: bool,
    mounts_of_spares_gofer: String,
    call_after_kill: Reply,
    killed_spare: String,
    next_spare: String,
    log: String,
    count_after_crash: Value,
}

impl Spares {
    fn on(mut server: Server) -> Self {
        server.start().deploy(COLD).success();
        let other = server.folder("other", &[("main.py", PROBE), ("hearth.toml", COLD), ("mark", "other's")]);
        server.deploy_folder(&other).success();
        server.await_warm("other", 0);

        // A restore of `other` has left this spare, and a session of `probe` takes it.
        let spare = await_spare(&server);
        let files_of_session = server.in_session("a", "[next(counter), sh('ls')]")[1].take();
        let session_runs_in_spare = server.sentries().iter().any(|sentry| sentry.arguments.contains(&spare));
        let processes = processes_of(&server, &spare);
        let gofer = processes.iter().find(|process| process.arguments.starts_with("runsc-gofer")).unwrap();
        let mounts_of_spares_gofer = fs::read_to_string(format!("/proc/{}/mountinfo", gofer.pid)).unwrap();

        let killed_spare = await_spare(&server);
        for process in processes_of(&server, &killed_spare) {
            process.signal(Signal::KILL);
        }
        eventually(|| processes_of(&server, &killed_spare), Vec::is_empty);
        Self {
            files_of_session,
            session_runs_in_spare,
            mounts_of_spares_gofer,
            call_after_kill: server.send("POST /fn/other/eval", &[], b"sh('cat mark')"),
            killed_spare,
            next_spare: await_spare(&server),
            log: server.log(),
            count_after_crash: server.crash().start().in_session("a", "next(counter)"),
        }
    }
}

/// The same steps on a server of this account, and on one of an ordinary user.
static FOR_BOTH_USERS: Shared<Vec<Spares>> = Shared::new(|| {
    hearth_harness::at_once(2, |number| {
        let mut server = unstarted();
        if number == 1 {
            server.drop_privileges();
        }
        Spares::on(server)
    })
});

#[test]
fn a_spare_serves_any_function() {
    for spares in FOR_BOTH_USERS.get().iter() {
        assert!(spares.session_runs_in_spare);
        assert_eq!(spares.files_of_session, "hearth.toml\nmain.py\n");
    }
}

#[test]
fn a_spare_gets_its_layers_read_only() {
    for spares in FOR_BOTH_USERS.get().iter() {
        let mounts = &spares.mounts_of_spares_gofer;
        let layers: Vec<_> = mounts.lines().filter(|line| line.contains("/layers/")).collect();
        assert!(layers.len() >= 2 && layers.iter().all(|line| line.contains(" ro,nosuid,nodev")), "{mounts}");
    }
}

#[test]
fn a_spare_that_dies_is_replaced_unnoticed() {
    for spares in FOR_BOTH_USERS.get().iter() {
        assert_eq!(spares.call_after_kill.clone().expect(200).json(), "other's");
        assert_ne!(spares.next_spare, spares.killed_spare);
        assert!(!spares.log.contains("created ahead"), "{}", spares.log);
    }
}

#[test]
fn a_session_in_a_spare_is_adopted_after_a_crash() {
    for spares in FOR_BOTH_USERS.get().iter() {
        assert_eq!(spares.count_after_crash, 1);
    }
}

#[test]
fn a_spare_that_does_not_work_fails_no_request() {
    let server = with_probe(COLD);
    server.await_warm("probe", 0);
    // The spare has the moved folder mounted, so it does not see what the restore puts into the new one.
    let vacant = server.data.join("sandboxes").join(await_spare(&server)).join("vacant");
    fs::rename(&vacant, vacant.with_extension("moved")).unwrap();
    fs::create_dir(&vacant).unwrap();

    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-start"), "restore");
    assert_contains(&server.log(), "no sandbox is created ahead");
}
