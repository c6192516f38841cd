//! Finds the programs of a Cargo package or workspace, and knows the command that compiles them.

use super::{Binary, CompiledProject};
use crate::project::folder::{Folder, MAX_SEARCHED};
use crate::project::plan::{Plan, Step};
use crate::project::text::ConfigError;
use crate::project::toml_file::TomlFile;
use crate::project::versions::Language;

const CARGO_TOML: &str = "Cargo.toml";
/// Compiles the program `$1` to the path `$2`, with the further arguments as options. All else stays in `/tmp`.
const BUILD_SCRIPT: &str = r#"name=$1 output=$2
shift 2
export CARGO_HOME=/tmp/cargo CARGO_TARGET_DIR=/tmp/target CARGO_HTTP_CAINFO="$SSL_CERT_FILE"
cargo build --release --bin "$name" "$@"
install -D "/tmp/target/release/$name" "./$output""#;

pub fn read(folder: Folder<'_>) -> Result<Option<CompiledProject>, ConfigError> {
    if !folder.has(CARGO_TOML) {
        return Ok(None);
    }
    let manifest = TomlFile::read(folder, CARGO_TOML)?;
    let mut binaries = binaries_of(folder, "", &manifest);
    for member in members(folder, &manifest) {
        let file = format!("{member}/{CARGO_TOML}");
        if folder.has(&file) {
            binaries.extend(binaries_of(folder, &member, &TomlFile::read(folder, &file)?));
        }
    }
    let default_name = manifest.string(&["package", "default-run"]).or(manifest.string(&["package", "name"]));
    Ok(Some(CompiledProject {
        language: Language::Rust,
        manifest: CARGO_TOML,
        tool: "cargo",
        output_folder: "/app/target/release",
        binaries,
        default_name: default_name.map(String::from),
    }))
}

/// Returns the folders of a workspace's other packages.
fn members(folder: Folder<'_>, manifest: &TomlFile) -> Vec<String> {
    let expand = |member: &str| match member.strip_suffix('*') {
        Some(parent) => folder.names_in(parent).iter().map(|name| format!("{parent}{name}")).collect(),
        None => vec![member.to_owned()],
    };
    let key = if manifest.has(&["workspace", "default-members"]) { "default-members" } else { "members" };
    let listed = manifest.strings(&["workspace", key]).into_iter().filter(|member| *member != ".");
    listed.take(MAX_SEARCHED).flat_map(expand).take(MAX_SEARCHED).collect()
}

/// Returns the programs that a package lists, and those that Cargo finds by their paths.
fn binaries_of(folder: Folder<'_>, package: &str, manifest: &TomlFile) -> Vec<Binary> {
    let listed = manifest.get(&["bin"]).and_then(toml::Value::as_array).map(Vec::as_slice).unwrap_or_default();
    let values_of = |key| listed.iter().take(MAX_SEARCHED).filter_map(move |table| table.get(key)?.as_str());
    let mut names: Vec<String> = values_of("name").map(String::from).collect();

    let is_unlisted =
        |path: &str| folder.has(&format!("./{package}/{path}")) && !values_of("path").any(|own| own == path);
    if is_unlisted("src/main.rs") {
        names.extend(manifest.string(&["package", "name"]).map(String::from));
    }
    let in_bin_folder = folder.names_in(&format!("./{package}/src/bin"));
    let unlisted = in_bin_folder.iter().filter(|name| is_unlisted(&format!("src/bin/{name}")));
    names.extend(unlisted.map(|name| name.trim_end_matches(".rs").into()));

    names.sort();
    names.dedup();
    names.into_iter().map(|name| Binary { name, package: package.into() }).collect()
}

/// Names the settings for rustup that have no effect, as the compiler comes from conda-forge.
pub fn record_unread_settings(folder: Folder<'_>, plan: &mut Plan) -> Result<(), ConfigError> {
    let file = "rust-toolchain.toml";
    let settings = TomlFile::read(folder, file)?;
    for key in ["components", "targets"].into_iter().filter(|key| settings.has(&["toolchain", key])) {
        plan.record("not read", format!("{key}, because only the compiler for the server is installed"), file);
    }
    Ok(())
}

pub fn build_step(folder: Folder<'_>, binary: &Binary, output: &str) -> Step {
    let manifest = format!("--manifest-path={}/{CARGO_TOML}", binary.package);
    let mut options = Vec::new();
    // With this option, Cargo refuses a lock file that is out of date.
    if folder.has("Cargo.lock") {
        options.push("--locked");
    }
    if !binary.package.is_empty() {
        options.push(&manifest);
    }
    let title = format!("cargo build --release --bin {} {}", binary.name, options.join(" "));
    Step::shell_script(title.trim_end(), BUILD_SCRIPT, &[&[&*binary.name, output], &options[..]].concat())
}
