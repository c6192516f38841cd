//! The examples that each command's `--help` ends with. A test checks that every example parses.

/// Each top-level command's name, with its examples.
const EXAMPLES: &[(&str, &[&str])] = &[
    ("up", &["hearth up app", "hearth up app --watch --listen 127.0.0.1:3000"]),
    ("serve", &["hearth serve", "hearth serve --config server.toml --data-dir /srv/hearth"]),
    ("setup", &["hearth setup", "hearth setup --runtime gvisor --minimal"]),
    ("doctor", &["hearth doctor", "hearth doctor --config server.toml --json"]),
    ("new", &["hearth new python app", "hearth new bot reviewer"]),
    ("deploy", &["hearth deploy app", "hearth deploy . --name api-v2 --dry-run"]),
    (
        "invoke",
        &[
            "hearth invoke app '/?name=you'",
            "hearth invoke app /jobs -d @job.json --session ann --async",
            "hearth invoke app /report --async --delay 10m --callback https://example.com/done",
        ],
    ),
    ("logs", &["hearth logs app -f", "hearth logs app --egress --since 10m"]),
    ("function", &["hearth function show app", "hearth function rollback app --to 3"]),
    ("invocation", &["hearth invocation list app --state failed", "hearth invocation retry --failed app"]),
    (
        "subscription",
        &["hearth subscription set ops https://example.com/hearth --event sandbox.lost", "hearth subscription list"],
    ),
    ("callback-secret", &["hearth callback-secret"]),
    (
        "sandbox",
        &[
            "hearth sandbox create --memory 1GiB",
            "hearth sandbox exec -it app/ann",
            "hearth sandbox run sb-0123456789abcdef 'print(6 * 7)'",
            "hearth sandbox fork app/ann --session bob",
        ],
    ),
    ("template", &["hearth template build tools.toml", "hearth template tag tools tools:stable"]),
    ("snapshot", &["hearth snapshot list", "hearth snapshot rm before-upgrade"]),
    ("secret", &["hearth secret set openai --host api.openai.com", "hearth secret list"]),
    (
        "org",
        &[
            "hearth org create acme",
            "hearth org set acme --sandboxes 20 --memory 8GiB --storage 50GiB --request-rate 200",
        ],
    ),
    ("key", &["hearth key create --name ci", "hearth key create --name website --function app"]),
    ("audit", &["hearth audit", "hearth audit --kind secret --target openai"]),
    ("node", &["hearth node list", "hearth node drain worker-2"]),
    ("migrate", &["hearth migrate --to-database postgres://hearth@db/hearth --to-store s3://bucket/hearth"]),
    ("backup", &["hearth backup /backups/monday.tar"]),
    ("restore", &["hearth restore /backups/monday.tar --data-dir /srv/hearth"]),
    ("rotate-master-key", &["hearth rotate-master-key", "hearth rotate-master-key --config server.toml --to new-key"]),
    ("env", &["hearth env e2b", "hearth env aws"]),
    ("mcp", &["hearth mcp"]),
    ("completions", &["hearth completions bash"]),
    (
        "loadtest",
        &["hearth loadtest --html tour.html", "hearth loadtest --function app --rate 200 --threshold 'p99<50ms'"],
    ),
];

fn with_examples(command: clap::Command, lines: &[&str]) -> clap::Command {
    if lines.is_empty() {
        return command;
    }
    let existing = command.get_after_help().map(|text| format!("{text}\n\n")).unwrap_or_default();
    command.after_help(format!("{existing}Examples:\n  {}", lines.join("\n  ")))
}

/// Gives a nested command those of its parent's examples that use it, as in `hearth PARENT NESTED`.
fn with_own_examples(nested: clap::Command, parent_lines: &[&str]) -> clap::Command {
    let mut lines = parent_lines.to_vec();
    lines.retain(|line| line.split(' ').nth(2) == Some(nested.get_name()));
    with_examples(nested, &lines)
}

/// Adds the examples to the help of all commands.
pub fn add_to(mut root: clap::Command) -> clap::Command {
    for (name, lines) in EXAMPLES {
        root = root.mut_subcommand(name, |command| {
            with_examples(command, lines).mut_subcommands(|nested| with_own_examples(nested, lines))
        });
    }
    root
}

#[cfg(test)]
#[test]
fn every_command_has_examples() {
    for command in super::command().get_subcommands() {
        assert!(command.get_after_help().is_some_and(|text| text.to_string().contains("Examples")), "{command}");
    }
}

#[cfg(test)]
#[test]
fn every_example_parses() {
    for line in EXAMPLES.iter().flat_map(|(_, lines)| *lines) {
        let outcome = super::command().try_get_matches_from(shlex::split(line).unwrap());
        assert!(outcome.is_ok(), "{line}: {}", outcome.unwrap_err());
    }
}
