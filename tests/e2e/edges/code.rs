//! The limits on a function's code and on templates.

use std::fs;

use serde_json::json;

use super::{SERVER, text};
use crate::*;

/// Deploys an archive with a broken `hearth.toml` of one byte, and these entries, each a path and a size.
///
/// The settings are read only once the archive has been accepted, so an error that names `hearth.toml` shows that the
/// archive was within the limits. No entry holds more than one byte, whatever size it claims.
fn deploy_entries(entries: &[(&str, u64)]) -> Reply {
    let mut archive = tar::Builder::new(Vec::new());
    for &(path, size) in [("hearth.toml", 1)].iter().chain(entries) {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(if path == "." { tar::EntryType::Directory } else { tar::EntryType::Regular });
        header.set_size(size);
        let content: &[u8] = if size == 0 { b"" } else { b"?" };
        archive.append_data(&mut header, path, content).unwrap();
    }
    SERVER.get().send("PUT /v1/functions/edge", &[], &archive.into_inner().unwrap())
}

#[test]
fn a_path_in_the_code_has_up_to_1024_bytes() {
    // Five folders make the first 1000 bytes, because one name cannot be that long.
    let folders = format!("{}/", text(199)).repeat(5);

    deploy_entries(&[(&(folders.clone() + &text(24)), 0)]).expect_error(400, "invalid", "hearth.toml");
    deploy_entries(&[(&(folders + &text(25)), 0)]).expect_error(400, "invalid", "longer than 1024 bytes");
}

#[test]
fn the_code_has_up_to_100000_entries() {
    deploy_entries(&vec![(".", 0); 99_999]).expect_error(400, "invalid", "hearth.toml");
    deploy_entries(&vec![(".", 0); 100_000]).expect_error(413, "too_large", "100000 files");
}

#[test]
fn the_code_has_up_to_1_gib() {
    // The first size is accepted, and the server then finds that the content is missing.
    deploy_entries(&[("cut", (1 << 30) - 1)]).expect_error(400, "invalid", "not a whole tar");
    deploy_entries(&[("cut", 1 << 30)]).expect_error(413, "too_large", "1.0 GiB");
}

#[test]
fn a_recipe_copies_up_to_10000_files() {
    let server = SERVER.get();
    let folder = server.root.path().join("many");
    fs::create_dir(&folder).unwrap();
    for number in 0..10_000 {
        fs::write(folder.join(number.to_string()), "").unwrap();
    }
    let recipe = "from = 'absent'\n[files]\n'/many' = 'many'";

    // The files are accepted, and the build then fails for its missing parent.
    server.build("files", recipe).failure(1, "absent");

    fs::write(folder.join("one-more"), "").unwrap();
    server.build("files", recipe).failure(1, "more than 10000");
}

#[test]
fn a_template_has_up_to_7_ancestors() {
    let server = SERVER.get();
    let build = |depth: usize| {
        let parent = if depth == 1 { "base".into() } else { format!("t{}:latest", depth - 1) };
        server.build(&format!("t{depth}"), &format!("from = '{parent}'\nsteps = ['touch /{depth}']"))
    };
    for depth in 1..=7 {
        build(depth).success();
    }

    build(8).failure(1, "up to 7 ancestors");
}

#[test]
fn an_org_has_up_to_1000_tags() {
    let server = started();
    server.build("t", "from = 'base'\nsteps = ['true']").success();
    let add_tag = |number: usize| server.api("POST /templates/t/tags", json!({"name": format!("t:v{number}")}));
    // `base` and `t` have one tag each already.
    for number in 3..=1000 {
        add_tag(number).expect(200);
    }

    add_tag(1001).expect_error(409, "conflict", "up to 1000 tags");
}
