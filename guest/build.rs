//! Builds the two shared libraries of `native/`, for the guest to embed.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=native/src");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for feature in ["addon", "preload"] {
        // Cargo would pass on the guest's own flags, and a static build cannot make a shared library.
        let mut rustc = Command::new(env::var("RUSTC")?);
        rustc.args(["native/src/lib.rs", "--edition=2024", "--crate-type=cdylib", "--crate-name", feature]);
        rustc.args(["--cfg", &format!("feature=\"{feature}\""), "--target", &env::var("TARGET")?]);
        rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols", "-Clink-arg=-nostdlib"]);
        // Each library leaves out what only the other uses.
        rustc.args(["--allow", "dead_code"]);
        if let Ok(linker) = env::var("RUSTC_LINKER") {
            rustc.arg(format!("-Clinker={linker}"));
        }
        rustc.arg("-o").arg(out.join(format!("{feature}.so")));

        if !rustc.status()?.success() {
            return Err(format!("the hooks' {feature} library did not build").into());
        }
    }
    Ok(())
}
