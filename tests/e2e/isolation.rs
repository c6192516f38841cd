//! What a sandbox can see and do.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use hearth_harness::eventually;
use serde_json::json;

use crate::*;

#[test]
fn a_sandbox_has_nothing_of_the_host_or_of_another_sandbox() {
    let mut server = unstarted();
    server.set_variable("HOST_SECRET", "host-only").start().deploy(UNUSED).success();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();

    let names =
        server.eval("sorted(n for n, v in os.environ.items() if 'PROXY' not in n.upper() and '/run/hearth/' not in v)");
    assert_eq!(names, json!(["HEARTH_FUNCTION", "HOME", "LANG", "PATH", "PORT", "PYTHONUNBUFFERED", "USER"]));
    assert!(server.shell(&format!("ls {}", server.data.display())).contains("No such file"));
    assert_eq!(
        server.shell("cat /etc/hostname /etc/resolv.conf 2>&-; hostname"),
        "sandbox\nnameserver 127.0.0.1\nsandbox\n"
    );
    assert_eq!(server.eval("__import__('socket').if_nameindex()"), json!([[1, "lo"]]));
    assert_eq!(server.shell(&format!("curl -s http://127.0.0.1:{port}/; echo $?")), "7\n");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());

    let write = "id -un; touch /app/mine ~/mine /tmp/mine /dev/shm/mine; echo '#' >> main.py; ls /app/mine ~/mine";
    assert_eq!(server.shell(write), "sandbox\n/app/mine\n/home/sandbox/mine\n");
    assert_eq!(server.shell("ls /app/mine ~/mine /tmp/mine /dev/shm/mine 2>&-; tail -c 3 main.py"), "()\n");
    assert!(server.shell("touch /etc/mine").contains("Permission denied"));
}

#[test]
fn root_in_a_sandbox_can_change_files_but_not_mounts_and_cannot_reach_the_link() {
    let server = with_probe("user = 'root'");
    assert_eq!(server.shell("touch /usr/mine && chown 5:5 /usr/mine && id -u"), "0\n");
    for attempt in [
        "mount -t tmpfs none /mnt",
        "umount /proc/1/fd",
        "unshare --user --mount true",
        "/usr/sbin/chroot / true",
        "head -c 1 /proc/1/mem",
        "python3 -c 'from socket import *; socket(AF_INET, SOCK_RAW, IPPROTO_RAW)'",
        "ls /link /disk /proc/1/root/link /proc/1/cwd/../link /proc/1/fd/* /proc/1/task/1/fd 2>&- | grep .",
    ] {
        assert_eq!(server.shell(&format!("({attempt}) >/dev/null 2>&1 || echo refused")), "refused\n", "{attempt}");
    }
    for folder in fs::read_dir(server.data.join("sandboxes")).unwrap() {
        let link = folder.unwrap().path().join("link");
        eventually(|| fs::read_dir(&link).map_or(0, Iterator::count), |&sockets| sockets == 0);
    }
}

#[test]
fn the_guest_reaps_orphans() {
    let server = with_probe("");
    let orphan = server.shell("sleep 0.1 >/dev/null 2>&1 & echo $!");
    eventually(|| server.shell(&format!("cat /proc/{}/stat 2>&-", orphan.trim())), String::is_empty);
    assert!(server.shell("cat /proc/1/cmdline").starts_with("/guest\0"));
}

#[test]
fn the_guest_starts_in_a_root_with_no_libc() {
    const PROGRAM: &str = r#"
        use std::io::{BufRead, BufReader, Write};
        fn main() {
            for socket in std::net::TcpListener::bind("127.0.0.1:8080").unwrap().incoming().flatten() {
                BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).count();
                let mut names: Vec<_> = std::fs::read_dir("/").unwrap().map(|entry| entry.unwrap().file_name()).collect();
                names.sort();
                let _ = write!(&socket, "HTTP/1.0 200 OK\r\n\r\n{}", names.join(" ".as_ref()).display());
            }
        }"#;
    let mut server = unstarted();
    // A tar with no entry is the emptiest template that there is.
    fs::write(server.use_own_cache(), [0; 1024]).unwrap();
    let folder = server.folder("bare", &[("main.rs", PROGRAM), ("hearth.toml", "command = ['./main']")]);
    Output::of(
        Command::new("rustc").args(["--edition=2024", "-Ctarget-feature=+crt-static", "main.rs"]).current_dir(&folder),
    )
    .success();
    server.start().deploy_folder(&folder).success();
    let reply = server.get("/fn/bare").expect(200);
    assert_eq!((&*reply.text(), reply.header("hearth-start")), ("app dev etc home proc run sys tmp", "warm"));
}
