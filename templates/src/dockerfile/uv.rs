//! Keeps `uv run` from installing again what a Dockerfile has installed.
//!
//! uv takes a project for changed if the ctime of its files has changed, and no layer can keep a ctime. `uv run` would
//! therefore rebuild the project as it starts, which needs the network and the right to write to its environment.

use crate::project::Plan;

/// With one of these options, `uv sync` leaves something for `uv run` to install, or `uv run` asks for more.
const PARTIAL_SYNC: &str = "--no-install-";
const MORE_PACKAGES: [&str; 3] = ["--all-", "--extra", "--group"];

/// Sets `UV_NO_SYNC` if the plan's command is `uv run`, and its last `uv sync` has installed the whole project.
pub fn skip_repeated_sync(plan: &mut Plan, dockerfile: &str) {
    let is_complete = last_uv_call(plan, "build", "sync").is_some_and(|words| !has_option(&words, PARTIAL_SYNC));
    let needs_no_more = last_uv_call(plan, "command", "run")
        .is_some_and(|words| !MORE_PACKAGES.iter().any(|option| has_option(&words, option)));
    if is_complete && needs_no_more {
        plan.env.insert("UV_NO_SYNC".into(), "1".into());
        plan.record("variable", "UV_NO_SYNC=1, because the build has run `uv sync`", dockerfile);
    }
}

/// Returns the words that follow the last `uv SUBCOMMAND` among the plan's lines about `subject`.
fn last_uv_call<'a>(plan: &'a Plan, subject: &str, subcommand: &str) -> Option<Vec<&'a str>> {
    let mut lines = plan.decisions.iter().rev().filter(|decision| decision.subject == subject);
    lines.find_map(|decision| {
        let words: Vec<_> = decision.choice.split([' ', '"', ',', '[', ']']).filter(|word| !word.is_empty()).collect();
        let position = words.windows(2).rposition(|pair| pair == ["uv", subcommand])?;
        Some(words[position + 2..].to_vec())
    })
}

fn has_option(words: &[&str], prefix: &str) -> bool {
    words.iter().any(|word| word.starts_with(prefix))
}
