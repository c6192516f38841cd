//! The built-in templates.

use crate::project::{BuildFile, Step, default_node_step};

/// The template that E2B's API calls `base`.
pub const AGENT_BASE: &str = "agent-base";
pub const CODE_INTERPRETER: &str = "code-interpreter-v1";

/// The files of the code interpreter, each with its path in the template.
const INTERPRETER_FILES: [(&str, &str); 10] = [
    ("/opt/hearth/interpreter/server.py", include_str!("../interpreter/server.py")),
    ("/opt/hearth/interpreter/caller.py", include_str!("../interpreter/caller.py")),
    ("/opt/hearth/interpreter/contexts.py", include_str!("../interpreter/contexts.py")),
    ("/opt/hearth/interpreter/events.py", include_str!("../interpreter/events.py")),
    ("/opt/hearth/interpreter/kernel.py", include_str!("../interpreter/kernel.py")),
    ("/opt/hearth/interpreter/node-kernel.cjs", include_str!("../interpreter/node-kernel.cjs")),
    ("/opt/hearth/interpreter/python_kernel.py", include_str!("../interpreter/python_kernel.py")),
    ("/usr/local/share/jupyter/kernels/python/kernel.json", include_str!("../interpreter/python.json")),
    ("/usr/local/share/jupyter/kernels/javascript/kernel.json", include_str!("../interpreter/javascript.json")),
    ("/usr/local/share/jupyter/kernels/typescript/kernel.json", include_str!("../interpreter/typescript.json")),
];

/// A template that all orgs share.
pub struct Builtin {
    pub name: &'static str,
    pub recipe: &'static str,
    /// Whether the template is for agents. Those differ from the others in two ways. An org's own template of the same
    /// name takes its place, because users had these names before Hearth did. And a request for a sandbox does not wait
    /// for the whole build, because agents' clients give up sooner than that.
    pub is_for_agents: bool,
}

/// A template comes after the one that it is built on.
pub const BUILTINS: [Builtin; 5] = [
    Builtin { name: "base", recipe: include_str!("../base.toml"), is_for_agents: false },
    Builtin { name: "node", recipe: include_str!("../node.toml"), is_for_agents: false },
    Builtin { name: "code-runtime", recipe: include_str!("../code-runtime.toml"), is_for_agents: false },
    Builtin { name: AGENT_BASE, recipe: include_str!("../agent-base.toml"), is_for_agents: true },
    Builtin { name: CODE_INTERPRETER, recipe: include_str!("../code-interpreter-v1.toml"), is_for_agents: true },
];

impl Builtin {
    pub fn named(name: &str) -> Option<&'static Self> {
        BUILTINS.iter().find(|builtin| builtin.name == name)
    }

    /// Returns the step that comes after those of the recipe, which cannot express it.
    pub fn last_step(&self) -> Option<Step> {
        let file = |(path, text): (&str, &str)| BuildFile::text(path.into(), text.into());
        match self.name {
            "node" => Some(default_node_step()),
            CODE_INTERPRETER => Some(Step::Files(INTERPRETER_FILES.map(file).into())),
            _ => None,
        }
    }

    /// Returns the name under which the default org has the template's tag. No user's template can have a name that
    /// begins with an underscore.
    pub fn stored_name(&self) -> String {
        if self.is_for_agents { format!("_{}", self.name) } else { self.name.into() }
    }
}

/// Returns whether no org may have a template of its own with this name.
pub fn is_reserved(name: &str) -> bool {
    BUILTINS.iter().any(|builtin| builtin.stored_name() == name)
}
