//! The example projects that `hearth new` writes. Their files are in `templates/starters`, and are compiled in.

/// One example project.
pub struct Starter {
    /// The name that the user chooses it by.
    pub kind: &'static str,
    /// Each file's name and content.
    pub files: &'static [(&'static str, &'static str)],
}

macro_rules! starter {
    ($kind:literal: $($file:literal),+) => {
        Starter { kind: $kind, files: &[$(($file, include_str!(concat!("../starters/", $kind, "/", $file)))),+] }
    };
}

pub const STARTERS: &[Starter] = &[
    starter!("python": "main.py", "hearth.toml", ".gitignore"),
    starter!("node": "index.js", "package.json", "hearth.toml", ".gitignore"),
    starter!("shell": "run.sh", "hearth.toml"),
    starter!("webhook": "main.py", "send.py", "hearth.toml", ".gitignore"),
    starter!("agent": "main.py", "hearth.toml", ".gitignore"),
    starter!("bot": "main.py", "hearth.toml", ".gitignore"),
    starter!("lambda": "app.py", "hearth.toml", ".gitignore"),
];
