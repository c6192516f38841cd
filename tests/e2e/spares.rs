//! gVisor sandboxes that are created ahead of their restore.

use std::fs;

use hearth_harness::eventually;
use hearth_harness::processes::Process;
use rustix::process::Signal;

use crate::*;

const COLD: &str = "isolation = 'request'\npool.warm = 0";

fn await_spare(server: &Server) -> String {
    eventually(|| server.spares(), |spares| spares.len() == 1).remove(0)
}

fn serve_any_function_and_are_never_missed(mut server: Server) {
    server.start().deploy(COLD).success();
    let other = server.folder("other", &[("main.py", PROBE), ("hearth.toml", COLD), ("mark", "other's")]);
    server.deploy_folder(&other).success();
    server.await_warm("other", 0);

    // The session of one function takes the spare that a restore of the other has left.
    let spare = await_spare(&server);
    assert_eq!(server.try_in_session("a", "[next(counter), sh('ls')]").expect(200).json()[1], "hearth.toml\nmain.py\n");
    let mut processes = server.strays().into_iter().filter(|process| process.arguments.contains(&spare));
    assert!(server.sentries().iter().any(|sentry| sentry.arguments.contains(&spare)));
    let gofer = processes.find(|process| process.arguments.starts_with("runsc-gofer")).unwrap();
    let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", gofer.pid)).unwrap();
    let layers: Vec<_> = mounts.lines().filter(|line| line.contains("/layers/")).collect();
    assert!(layers.len() >= 2 && layers.iter().all(|line| line.contains(" ro,nosuid,nodev")), "{mounts}");

    let killed = await_spare(&server);
    let of_spare = |process: &Process| process.arguments.contains(&killed);
    server.strays().into_iter().filter(of_spare).for_each(|process| process.signal(Signal::KILL));
    eventually(|| server.strays().iter().any(of_spare), |is_there| !is_there);
    assert_eq!(server.send("POST /fn/other/eval", &[], b"sh('cat mark')").expect(200).json(), "other's");
    assert_ne!(await_spare(&server), killed);
    assert!(!server.log().contains("created ahead"));

    server.crash().start();
    assert_eq!(server.try_in_session("a", "next(counter)").expect(200).json(), 1);
}

#[test]
fn a_spare_serves_any_function_and_none_is_missed_if_it_dies() {
    serve_any_function_and_are_never_missed(unstarted());
}

#[test]
fn an_ordinary_user_has_spares_too() {
    let mut server = unstarted();
    server.drop_privileges();
    serve_any_function_and_are_never_missed(server);
}

#[test]
fn a_spare_that_does_not_work_fails_no_request() {
    let server = with_probe(COLD);
    server.await_warm("probe", 0);
    let vacant = server.data.join("sandboxes").join(await_spare(&server)).join("vacant");
    fs::rename(&vacant, vacant.with_extension("moved")).and_then(|()| fs::create_dir(&vacant)).unwrap();
    assert_eq!(server.get("/fn/probe").expect(200).header("hearth-start"), "restore");
    assert!(server.log().contains("no sandbox is created ahead"));
}
