//! Finds the programs of a Go module, and knows the commands that compile them.

use super::{Binary, CompiledProject};
use crate::project::folder::Folder;
use crate::project::plan::{Plan, Step};
use crate::project::text::ConfigError;
use crate::project::versions::Language;

const GO_MOD: &str = "go.mod";
/// How many files of a folder are read to learn its package's name. Some may be scripts that a build leaves out.
const MAX_FILES_READ: usize = 4;
const NOT_PROGRAMS: [&str; 4] = ["examples", "scripts", "tools", "vendor"];
/// The modules stay in the layer of the dependencies, and the compiler's cache in `/tmp`, which is not kept.
const VARIABLES: &str = "export GOMODCACHE=/opt/hearth/go-modules GOCACHE=/tmp/go-cache";

pub fn read(folder: Folder<'_>) -> Result<Option<CompiledProject>, ConfigError> {
    let Some(go_mod) = folder.read(GO_MOD)? else { return Ok(None) };
    let module = go_mod.content.lines().find_map(|line| line.strip_prefix("module")?.split_whitespace().next());
    let is_major_version = |part: &str| part.strip_prefix('v').is_some_and(|number| number.parse::<u32>().is_ok());
    let mut parts = module.unwrap_or_default().trim_matches('"').rsplit('/');
    let module_name = parts.find(|part| !is_major_version(part) && !part.is_empty()).unwrap_or("server");

    let mut packages = vec![String::new()];
    packages.extend(folder.names_in("cmd").iter().map(|name| format!("cmd/{name}")));
    packages.extend(folder.names_in("").into_iter().filter(|name| !NOT_PROGRAMS.contains(&name.as_str())));
    let binaries = packages.into_iter().filter(|package| is_main_package(folder, package)).map(|package| {
        let name = if package.is_empty() { module_name } else { package.trim_start_matches("cmd/") };
        Binary { name: name.into(), package }
    });
    Ok(Some(CompiledProject {
        language: Language::Go,
        manifest: GO_MOD,
        tool: "go",
        output_folder: "/app/bin",
        binaries: binaries.collect(),
        default_name: Some(module_name.into()),
    }))
}

fn is_main_package(folder: Folder<'_>, package: &str) -> bool {
    let names = folder.names_in(package);
    let files = names.iter().filter(|name| name.ends_with(".go") && !name.ends_with("_test.go"));
    let mut sources =
        files.take(MAX_FILES_READ).filter_map(|name| folder.read_if_possible(&format!("./{package}/{name}")));
    let is_built = |source: &String| !source.contains("//go:build ignore") && !source.contains("//go:build tools");
    sources
        .find(is_built)
        .is_some_and(|source| source.lines().any(|line| line.split_whitespace().take(2).eq(["package", "main"])))
}

/// Adds the steps that download the modules before the code is added, unless they are part of the project.
pub fn add_download(folder: Folder<'_>, plan: &mut Plan) -> Result<(), ConfigError> {
    let replaces_with_folder = folder.read_if_possible(GO_MOD).is_some_and(|go_mod| go_mod.contains("=> ."));
    if folder.has("go.sum") && !folder.has("vendor") && !folder.has("go.work") && !replaces_with_folder {
        let title = "go mod download";
        plan.dependencies.push(Step::Files(folder.copies_of(&[GO_MOD, "go.sum"])?));
        plan.dependencies.push(Step::shell_script(title, &format!("{VARIABLES}; {title}"), &[]));
        plan.record("install", title, "go.sum");
    }
    Ok(())
}

pub fn build_step(binary: &Binary, output: &str) -> Step {
    let package = format!("./{}", binary.package);
    let script = format!("{VARIABLES}; go build -buildvcs=false -o \"$1\" \"$2\"");
    Step::shell_script(format!("go build -o {output} {package}"), &script, &[output, &package])
}
