//! Builds the guest as a static program, for `hearth` to embed.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("Hearth runs on Linux only".into());
    }
    for input in ["../guest", "../Cargo.lock", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // OUT_DIR is PROFILE/build/PACKAGE/out. Beside PROFILE, one build of the guest serves clippy, tests and release.
    let is_usual = out.ancestors().nth(2).is_some_and(|folder| folder.ends_with("build"));
    let target_dir = out.ancestors().nth(4).filter(|_| is_usual).unwrap_or(&out).join("guest");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--package", "hearth-guest", "--example", "hearth-guest", "--profile", "guest"]);
    // With `--target`, the flags do not reach procedural macros, which cannot be static.
    cargo.args(["--target", &target]).arg("--target-dir").arg(&target_dir);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static").env_remove("RUSTC_WORKSPACE_WRAPPER");
    if !cargo.status()?.success() {
        return Err("the guest did not build; it needs the static C library (libc6-dev on Debian)".into());
    }
    std::fs::copy(target_dir.join(target).join("guest/examples/hearth-guest"), out.join("guest"))?;
    Ok(())
}
