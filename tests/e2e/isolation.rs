//! What a sandbox can see and do.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::*;

/// A server with a variable that no sandbox may see. Each request to its probe gets a new sandbox.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.set_variable("HOST_SECRET", "host-only").start().deploy(UNUSED).success();
    server
});

/// A server whose probe runs as root, in one sandbox.
static AS_ROOT: Shared<Server> = Shared::new(|| with_probe("user = 'root'\npool.max = 1"));

#[test]
fn a_sandbox_has_none_of_the_hosts_variables() {
    // The variables that are left out point programs at the gateway and its certificate.
    let list = "sorted(n for n, v in os.environ.items() if 'PROXY' not in n.upper() and '/run/hearth/' not in v)";
    let expected = json!(["HEARTH_FUNCTION", "HOME", "LANG", "PATH", "PORT", "PYTHONUNBUFFERED", "USER"]);
    assert_eq!(SERVER.get().eval(list), expected);
}

#[test]
fn a_sandbox_cannot_see_the_data_dir() {
    let server = SERVER.get();
    assert_contains(&server.shell(&format!("ls {}", server.data.display())), "No such file");
}

#[test]
fn a_sandbox_has_neither_the_hosts_name_nor_its_resolver() {
    let seen = SERVER.get().shell("cat /etc/hostname /etc/resolv.conf 2>&-; hostname");
    assert_eq!(seen, "sandbox\nnameserver 127.0.0.1\nsandbox\n");
}

#[test]
fn a_sandbox_has_only_a_loopback_of_its_own() {
    let server = SERVER.get();
    assert_eq!(server.eval("__import__('socket').if_nameindex()"), json!([[1, "lo"]]));

    let on_the_host = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = on_the_host.local_addr().unwrap();
    // curl exits with 7 when it cannot connect.
    assert_eq!(server.shell(&format!("curl -s http://{address}/; echo $?")), "7\n");
    on_the_host.set_nonblocking(true).unwrap();
    assert!(on_the_host.accept().is_err());
}

#[test]
fn what_one_sandbox_writes_is_not_in_the_next() {
    let server = SERVER.get();
    let write = "id -un; touch /app/mine ~/mine /tmp/mine /dev/shm/mine; echo '#' >> main.py; ls /app/mine ~/mine";
    assert_eq!(server.shell(write), "sandbox\n/app/mine\n/home/sandbox/mine\n");
    assert_eq!(server.shell("ls /app/mine ~/mine /tmp/mine /dev/shm/mine 2>&-; tail -c 3 main.py"), "()\n");
}

#[test]
fn the_default_user_cannot_change_system_files() {
    assert_contains(&SERVER.get().shell("touch /etc/mine"), "Permission denied");
}

#[test]
fn root_in_a_sandbox_can_change_system_files() {
    assert_eq!(AS_ROOT.get().shell("touch /usr/mine && chown 5:5 /usr/mine && id -u"), "0\n");
}

#[track_caller]
fn assert_refused_to_root(attempt: &str) {
    let outcome = AS_ROOT.get().shell(&format!("({attempt}) >/dev/null 2>&1 || echo refused"));
    assert_eq!(outcome, "refused\n", "{attempt}");
}

#[test]
fn root_in_a_sandbox_cannot_change_mounts() {
    assert_refused_to_root("mount -t tmpfs none /mnt");
    assert_refused_to_root("umount /proc/1/fd");
    assert_refused_to_root("unshare --user --mount true");
    assert_refused_to_root("/usr/sbin/chroot / true");
}

#[test]
fn root_in_a_sandbox_cannot_open_a_raw_socket() {
    assert_refused_to_root("python3 -c 'from socket import *; socket(AF_INET, SOCK_RAW, IPPROTO_RAW)'");
}

#[test]
fn root_in_a_sandbox_cannot_follow_the_guests_working_folder() {
    assert_refused_to_root("ls /proc/1/cwd/");
}

#[test]
fn root_in_a_sandbox_cannot_reach_the_link() {
    assert_refused_to_root("head -c 1 /proc/1/mem");
    assert_refused_to_root(
        "ls /link /disk /proc/1/root/link /proc/1/cwd/../link /proc/1/fd/* /proc/1/task/1/fd 2>&- | grep .",
    );
}

#[test]
fn the_links_socket_is_removed_once_the_guest_has_connected() {
    let server = AS_ROOT.get();
    server.eval("1");
    for folder in fs::read_dir(server.data.join("sandboxes")).unwrap() {
        let link = folder.unwrap().path().join("link");
        eventually(|| fs::read_dir(&link).map_or(0, Iterator::count), |&sockets| sockets == 0);
    }
}

#[test]
fn the_guest_is_the_first_process() {
    assert!(SERVER.get().shell("cat /proc/1/cmdline").starts_with("/guest\0"));
}

#[test]
fn the_guest_reaps_orphans() {
    let server = AS_ROOT.get();
    let orphan = server.shell("sleep 0.1 >/dev/null 2>&1 & echo $!");
    eventually(|| server.shell(&format!("cat /proc/{}/stat 2>&-", orphan.trim())), String::is_empty);
}

/// A web server that answers with the names in `/`.
const LIST_ROOT: &str = r#"
    use std::io::{BufRead, BufReader, Write};
    fn main() {
        for socket in std::net::TcpListener::bind("127.0.0.1:8080").unwrap().incoming().flatten() {
            BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).count();
            let mut names: Vec<_> = std::fs::read_dir("/").unwrap().map(|entry| entry.unwrap().file_name()).collect();
            names.sort();
            let _ = write!(&socket, "HTTP/1.0 200 OK\r\n\r\n{}", names.join(" ".as_ref()).display());
        }
    }"#;

#[test]
fn the_guest_starts_in_a_root_with_no_libc() {
    let mut server = unstarted();
    let empty_tar = [0; 1024];
    let base_template = server.use_own_cache();
    fs::write(base_template, empty_tar).unwrap();
    let folder = server.folder("bare", &[("main.rs", LIST_ROOT), ("hearth.toml", "command = ['./main']")]);
    let static_build = ["--edition=2024", "-Ctarget-feature=+crt-static", "main.rs"];
    Output::of(Command::new("rustc").args(static_build).current_dir(&folder)).success();

    server.start().deploy_folder(&folder).success();
    let reply = server.get("/fn/bare").expect(200);
    assert_eq!(reply.text(), "app dev etc home proc run sys tmp");
    assert_eq!(reply.header("hearth-start"), "warm");
}
