//! Which archives the API takes as a function's code.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use super::{SERVER, serving_version};
use crate::*;

const FILES: [(&str, &str); 2] = [("main.py", PROBE), ("lib/data", "kept")];

/// Runs `tar -c` in `folder`, and deploys the archive as the function `name`.
fn upload(server: &Server, name: &str, folder: &Path, tar_arguments: &[&str]) -> Reply {
    let archive = Command::new("tar").arg("-c").args(tar_arguments).current_dir(folder).output().unwrap().stdout;
    server.send(&format!("PUT /v1/functions/{name}"), &[], &archive)
}

/// Asserts that the server refuses an archive of `folder` as the probe's new code, and keeps the old code.
#[track_caller]
fn assert_invalid(server: &Server, folder: &Path, tar_arguments: &[&str], cause: &str) {
    upload(server, "probe", folder, tar_arguments).expect_error(400, "invalid", cause);
    assert_eq!(serving_version(server, "probe"), 1);
}

#[test]
fn any_common_kind_of_tar_is_accepted() {
    let server = SERVER.get();
    let folder = server.folder("raw", &FILES);

    let plain = upload(&server, "raw", &folder, &["."]);
    assert_eq!(plain.expect(200).json()["version"], 1);

    // This archive is compressed, and has no entry for the folder `lib`.
    let pax = upload(&server, "raw", &folder, &["-z", "--format=pax", "main.py", "lib/data"]);
    assert_eq!(pax.expect(200).json()["version"], 2);
    assert_eq!(NamedProbe::new(&server, "raw").shell("cat lib/data"), "kept");
}

#[test]
fn a_path_that_climbs_out_is_refused() {
    let server = SERVER.get();
    let folder = server.folder("climbs", &FILES);
    assert_invalid(&server, &folder, &["-P", "../climbs/main.py"], "\"../climbs/main.py\" climbs out");
}

#[test]
fn code_with_nothing_to_run_is_refused() {
    let server = SERVER.get();
    let folder = server.folder("no-program", &[("lib/data", "")]);

    assert_invalid(&server, &folder, &["lib"], "nothing says what to run");
    server.deploy_folder(&folder).failure(1, "nothing says what to run");
}

#[test]
fn a_mistake_in_the_settings_is_refused_with_its_line() {
    let server = SERVER.get();
    let folder = server.folder("typo", &[("main.py", PROBE), ("hearth.toml", "\nmemroy = 1")]);
    assert_invalid(&server, &folder, &["."], "hearth.toml, line 2");
}

#[test]
fn a_name_with_capitals_is_refused() {
    let server = SERVER.get();
    upload(&server, "Probe", &server.folder("capitals", &FILES), &["."]).expect_error(400, "invalid", "lower-case");
}

#[test]
fn a_small_archive_that_unpacks_to_too_much_is_refused() {
    let server = SERVER.get();
    let folder = server.folder("sparse", &FILES);
    File::create(folder.join("huge")).unwrap().set_len((1 << 30) + 1).unwrap();

    upload(&server, "probe", &folder, &["--sparse", "huge"]).expect_error(413, "too_large", "more than 1.0 GiB");
    assert_eq!(serving_version(&server, "probe"), 1);
}

#[test]
fn an_archive_beyond_the_limit_on_bodies_is_refused_before_it_is_sent() {
    let server = SERVER.get();
    let mut wire = server.wire();

    wire.send_head("PUT /v1/functions/probe", &[("X-API-Key", &server.key), ("Content-Length", "2097153")]);

    wire.reply().expect_error(413, "too_large", "2MiB");
    assert_eq!(serving_version(&server, "probe"), 1);
}
