//! `handler`: which runtime runs a Lambda handler.

use super::command_line::CommandLine;
use super::text::ConfigError;
use super::{Folder, MAX_SEARCHED};

/// AWS's own client for Node is compiled as it is installed, which would need a C++ toolchain and minutes.
pub const NODE_RUNTIME: &str = include_str!("lambda-runtime.mjs");
pub const NODE_RUNTIME_PATH: &str = "/opt/hearth/lambda-runtime.mjs";

pub struct Handler {
    pub command: CommandLine,
    pub is_node: bool,
    /// What Lambda has installed for Python: each module, with its package.
    pub packages: Vec<(&'static str, &'static str)>,
}

impl Handler {
    /// `name` is `MODULE.FUNCTION`.
    pub fn find(folder: Folder<'_>, name: &str) -> Result<Self, ConfigError> {
        // In Python a dot parts folders too. In Node, the first one after the folders ends the file's name.
        let python = name.rsplit_once('.').unwrap_or_default().0.replace('.', "/");
        let start = name.rfind('/').unwrap_or(0);
        let node = &name[..name[start..].find('.').map_or(0, |dot| start + dot)];
        let words = |words: &[&str]| CommandLine(words.iter().chain([&name]).map(ToString::to_string).collect());
        if [".py", "/__init__.py"].iter().any(|ending| folder.has(&format!("{python}{ending}"))) {
            let scripts = folder.names().into_iter().filter(|file| file.ends_with(".py")).take(MAX_SEARCHED);
            let sources = scripts.chain([format!("{python}.py")]);
            let uses_aws =
                sources.filter_map(|file| folder.read(&file).ok()?).any(|text| text.content.contains("boto3"));
            let packages =
                [("awslambdaric", "'awslambdaric>=3'")].into_iter().chain(uses_aws.then_some(("boto3", "boto3")));
            return Ok(Self {
                command: words(&["python3", "-m", "awslambdaric"]),
                is_node: false,
                packages: packages.collect(),
            });
        }
        // A build may have yet to write the file.
        if [".js", ".mjs", ".cjs"].iter().any(|ending| folder.has(&format!("{node}{ending}")))
            || folder.has("package.json")
        {
            return Ok(Self { command: words(&["node", NODE_RUNTIME_PATH]), is_node: true, packages: Vec::new() });
        }
        Err(ConfigError(format!(
            "`handler` is {name:?}, and there is no {python}.py, {node}.js, {node}.mjs or {node}.cjs; for another language, set \
             `protocol = \"lambda\"` and `command`"
        )))
    }
}
