//! Builds the guest as a static program, which `setup` embeds in `hearth`.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("Hearth runs on Linux only".into());
    }
    for input in ["../../guest", "../../Cargo.lock", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = guest_target_dir(&out_dir);

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--package", "hearth-guest", "--example", "hearth-guest", "--profile", "guest"]);
    // With `--target`, the flags do not reach procedural macros, which cannot be static.
    cargo.args(["--target", &target]).arg("--target-dir").arg(&target_dir);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static").env_remove("RUSTC_WORKSPACE_WRAPPER");
    if !cargo.status()?.success() {
        return Err("the guest did not build; it needs the static C library (libc6-dev on Debian)".into());
    }
    std::fs::copy(target_dir.join(target).join("guest/examples/hearth-guest"), out_dir.join("guest"))?;
    Ok(())
}

/// Returns the folder to build the guest in. `out_dir` is normally `TARGET/PROFILE/build/PACKAGE/out`, and then a
/// folder beside PROFILE lets clippy, the tests and the release share one build of the guest.
fn guest_target_dir(out_dir: &Path) -> PathBuf {
    let is_normal_layout = out_dir.ancestors().nth(2).is_some_and(|folder| folder.ends_with("build"));
    match out_dir.ancestors().nth(4) {
        Some(target_dir) if is_normal_layout => target_dir.join("guest"),
        _ => out_dir.join("guest-target"),
    }
}
