//! Dockerfiles. They start from `scratch` and copy busybox in, so they need no registry. `images.rs` has one that does.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use hearth_harness::Shared;
use serde_json::json;

use crate::*;

static SERVER: Shared<Server> = Shared::new(started);

/// The first stage of each Dockerfile here.
const SHELL_STAGE: &str = r#"FROM scratch AS shell
COPY busybox /bin/
RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install -s /bin && echo app:x:7:8::/:/bin/sh >> /etc/passwd"]
RUN echo staff:x:50:other,app >> /etc/group && mkdir /srv && touch /srv/covered
"#;

const STAGES: &str = r#"
FROM shell AS build
ARG GREETING=hello
WORKDIR /src
COPY . .
RUN --mount=type=bind,source=notes/kept.txt,target=page.txt cp page.txt /tmp/mounted
RUN <<END
mkdir /tmp/out
ls -A . notes > /tmp/out/context
cp /tmp/mounted page.txt /tmp/out
echo "$GREETING" > /tmp/out/greeting
ln -s greeting /tmp/out/link
ln /tmp/out/mounted /tmp/out/twin
chown -h 5:6 /tmp/out/link
END

FROM shell AS unused
RUN false

FROM shell
RUN --mount=type=bind,source=notes,target=/srv test -f /srv/kept.txt -a ! -e /srv/covered
RUN test -f /srv/covered -a ! -e /srv/kept.txt
RUN --mount=type=cache,target=/srv test ! -e /srv/covered && touch /srv/cached
RUN --mount=type=cache,target=/srv test -f /srv/cached
WORKDIR /app
COPY --from=build /tmp/out .
COPY --chown=app --chmod=640 note?/k*.txt owned
COPY <<END written
in $PWD$HOME_UNSET
END
USER app
EXPOSE 3000
RUN cat <<END > /tmp/user
$(id -G)
END
CMD httpd -f -p 3000
"#;

/// Writes a folder with busybox, a few files, and a Dockerfile that goes on with `rest`.
fn write_context(server: &Server, name: &str, rest: &str, more_files: &[(&str, &str)]) -> PathBuf {
    let dockerfile = format!("{SHELL_STAGE}{rest}");
    let files = [
        ("Dockerfile", &*dockerfile),
        (".dockerignore", "Dockerfile\n.*\nnotes\n!notes/kept.txt\n"),
        ("notes/kept.txt", "kept"),
        ("notes/private.txt", "private"),
        ("page.txt", "page"),
    ];
    let folder = server.folder(name, &[&files, more_files].concat());
    fs::copy("/bin/busybox", folder.join("busybox")).unwrap();
    folder
}

/// What was seen as the Dockerfile with `STAGES` was deployed, and deployed again after a change.
struct Deploys {
    first: Output,
    /// What some commands printed in a session, by their lines.
    printed: Vec<(&'static str, String)>,
    after_change: Output,
    changed_page: String,
}

const CACHES: &str = "ls /srv; find / -xdev -name cached";
const LINKS: &str = "stat -c %h twin";
const OWNERS: &str = "stat -c '%n %u:%g %a' . owned link greeting";
const FILES: &str = "cat greeting mounted page.txt written /tmp/user; ls /src 2>&1 | wc -l; echo $GREETING$PORT";

static DEPLOYS: Shared<Deploys> = Shared::new(|| {
    let server = SERVER.get();
    let folder = write_context(&server, "site", STAGES, &[]);
    let first = server.deploy_folder(&folder);
    assert_eq!(first.code, 0, "{first:?}");
    let reply = server.send("GET /fn/site/greeting", &[("Hearth-Session", "a")], b"").expect(200);
    let session = Sandbox(reply.header("hearth-sandbox").into());
    let printed = ["cat context", CACHES, LINKS, OWNERS, FILES].map(|line| (line, server.run(&session, line))).into();

    fs::write(folder.join("hearth.toml"), "env.GREETING = 'changed'").unwrap();
    let after_change = server.deploy_folder(&folder);
    Deploys { first, printed, after_change, changed_page: server.get("/fn/site/link").expect(200).text() }
});

fn printed(line: &str) -> String {
    DEPLOYS.get().printed.iter().find(|(known, _)| *known == line).unwrap().1.clone()
}

#[test]
fn a_lone_dockerfile_builds_the_function_in_stages() {
    assert_eq!(printed(FILES), "hello\nkeptpagein \n8 50\n1\n3000\n");
}

#[test]
fn the_build_sees_no_ignored_file() {
    assert_eq!(printed("cat context"), ".:\nbusybox\nnotes\npage.txt\n\nnotes:\nkept.txt\n");
}

#[test]
fn files_have_the_owners_and_modes_that_the_dockerfile_gives_them() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("SKIPPED: only a server that runs as root keeps owners.");
    }
    assert_eq!(printed(OWNERS), ". 0:0 755\nowned 7:8 640\nlink 5:6 777\ngreeting 0:0 644\n");
}

#[test]
fn a_cache_is_not_part_of_the_result() {
    assert_eq!(printed(CACHES), "covered\n");
}

#[test]
fn a_copy_keeps_hard_links() {
    assert_eq!(printed(LINKS), "2\n");
}

#[test]
fn the_exposed_port_needs_no_search() {
    let log = &DEPLOYS.get().first.stderr;
    assert!(!log.contains("listens on"), "{log}");
}

#[test]
fn a_variable_sets_the_argument_of_its_name() {
    assert_eq!(DEPLOYS.get().changed_page, "changed\n");
}

#[test]
fn the_steps_before_a_change_are_cached() {
    assert_contains(&DEPLOYS.get().after_change.stderr, "(cached): COPY . .");
}

#[test]
fn a_dockerfile_builds_a_template() {
    let server = SERVER.get();
    write_context(&server, "tools", "COPY page.txt /etc/motd\nENV FROM=dockerfile", &[]);
    server.cli(&["template", "build", "functions/tools/Dockerfile"]).success();
    let sandbox = server.create_temporary(json!({"template": "tools"}));
    assert_eq!(server.run(&sandbox, "cat /etc/motd; echo \" $FROM\""), "page dockerfile\n");
}

#[test]
fn a_copy_of_an_ignored_file_fails_with_the_cause() {
    let server = SERVER.get();
    let folder = write_context(&server, "missing", "COPY notes/private.txt /", &[]);
    server
        .deploy_folder(&folder)
        .failure(1, "there is no notes/private.txt (the build gets no file that .dockerignore");
}

#[test]
fn a_link_in_the_context_never_leads_to_the_hosts_files() {
    let server = SERVER.get();
    let folder = write_context(&server, "linked", "COPY outside/page.txt /", &[]);
    symlink(&folder, folder.join("outside")).unwrap();
    server.deploy_folder(&folder).failure(1, "there is no outside/page.txt");
}

#[test]
fn a_project_that_is_detected_is_told_how_to_use_its_dockerfile() {
    let server = SERVER.get();
    write_context(&server, "both", "", &[("main.py", "")]);
    let plan = server.cli(&["deploy", "--dry-run", "functions/both"]).stderr;
    assert_contains(&plan, "Dockerfile, until you write `dockerfile = \"Dockerfile\"`");
}
