//! Tests of what Dockerfiles come down to. The end-to-end tests carry those actions out.

use std::fs;

use hearth_link::message::Program;
use tempfile::TempDir;

use super::*;
use crate::image::Defaults;
use crate::project::{Plan, Step};

fn read_with(text: &str, ignored: &str, arguments: &[(&str, &str)]) -> Result<Dockerfile, String> {
    read_target(text, ignored, None, arguments)
}

fn read_target(
    text: &str,
    ignored: &str,
    target: Option<&str>,
    arguments: &[(&str, &str)],
) -> Result<Dockerfile, String> {
    let context = TempDir::new().unwrap();
    fs::write(context.path().join("Dockerfile"), text).unwrap();
    fs::write(context.path().join(IGNORE_FILE), ignored).unwrap();
    let folder = Folder { path: context.path(), label: Path::new(""), left_out: &[] };
    let arguments = arguments.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Dockerfile::read(folder, "Dockerfile", target, arguments).map_err(|error| error.0)
}

fn read(text: &str) -> Dockerfile {
    read_with(text, "", &[]).unwrap()
}

/// Evaluates one stage with these instructions, on an image with these defaults.
fn evaluate_on(defaults: Defaults, instructions: &str) -> Result<(Vec<Action>, Defaults), String> {
    let dockerfile = read_with(&format!("FROM base\n{instructions}"), "", &[("GIVEN", "from outside")])?;
    let stage = &dockerfile.stages("amd64").unwrap()[0];
    let base = StageState { defaults, ..StageState::default() };
    let (steps, state) = dockerfile.evaluate(stage, "amd64", base).map_err(|error| error.0)?;
    let actions_of = |step| match step {
        Step::Instruction { actions, .. } => actions,
        other => panic!("{other:?}"),
    };
    Ok((steps.into_iter().flat_map(actions_of).collect(), state.defaults))
}

fn defaults_after(instructions: &str) -> Defaults {
    evaluate_on(Defaults::default(), instructions).unwrap().1
}

fn error_for(instructions: &str) -> String {
    evaluate_on(Defaults::default(), instructions).unwrap_err()
}

fn programs(instructions: &str) -> Vec<Program> {
    let (actions, _) = evaluate_on(Defaults::default(), instructions).unwrap();
    actions
        .into_iter()
        .filter_map(|action| if let Action::Run(program) = action { Some(program) } else { None })
        .collect()
}

fn scripts(instructions: &str) -> Vec<String> {
    programs(instructions).iter().map(|program| program.argv.last().unwrap().trim().into()).collect()
}

#[test]
fn only_the_images_that_the_last_stage_needs_are_fetched() {
    let dockerfile =
        read("FROM one AS Build\nFROM unused AS test\nFROM two\nCOPY --from=build a b\nCOPY --from=three a b");
    assert_eq!(dockerfile.images("amd64").unwrap(), ["one", "two", "three"]);
}

#[test]
fn global_arguments_choose_the_image() {
    let dockerfile = read_with("ARG A=1\nARG B=2\nFROM app:$A.${B}-$TARGETARCH", "", &[("B", "9")]).unwrap();
    assert_eq!(dockerfile.images("arm64").unwrap(), ["app:1.9-arm64"]);
}

#[test]
fn a_copy_from_a_later_stage_is_refused() {
    let error = read_with("FROM one AS first\nCOPY --from=last a b\nFROM first AS last", "", &[]).unwrap_err();
    assert!(error.contains("line 2: the stage last has to come before"), "{error}");
}

#[test]
fn an_argument_reaches_the_steps_but_not_the_function() {
    let instructions = "ARG GIVEN=default OWN=own\nRUN true";
    let env = &programs(instructions)[0].env;
    assert_eq!([&env["GIVEN"], &env["OWN"]], ["from outside", "own"]);
    assert!(defaults_after(instructions).env.is_empty());
}

#[test]
fn variables_are_quoted_and_expanded_as_docker_does() {
    let env = defaults_after(
        "ENV A=1\nENV A=2 B=\"$A and \\\"$\" C='$A' \\\n  # note\n  D=${NONE:-a\\ b}${A:+c}\nENV E old  form $A",
    )
    .env;
    assert_eq!(Vec::from_iter(env.values()), ["2", "1 and \"$", "$A", "a bc", "old  form 2"]);
}

#[test]
fn variables_cannot_grow_without_bound() {
    let error = error_for(&format!("ENV A=a\n{}", "ENV A=$A$A\n".repeat(60)));
    assert!(error.contains("more than 64KiB"), "{error}");
}

#[test]
fn heredocs_cannot_multiply_a_large_variable() {
    let grow = "ENV A=$A$A\n".repeat(15);
    let error = error_for(&format!("ENV A=a\n{grow}{}", "COPY <<E /\n$A\nE\n".repeat(400)));
    assert!(error.contains("the stage is too large"), "{error}");
}

#[test]
fn a_stages_own_port_replaces_its_bases() {
    let base = Defaults { port: Some(9229), ..Defaults::default() };
    assert_eq!(evaluate_on(base, "EXPOSE 3000-3010").unwrap().1.port, Some(3000));
}

#[test]
fn a_continued_command_loses_its_comments() {
    assert_eq!(scripts("RUN one \\  \n  # note\n\n  two"), ["one   two"]);
}

#[test]
fn heredocs_may_stand_anywhere_in_a_command() {
    let several = "cat <<A > a && cat <<-'B' > b\nFROM x\nA\n\té\n\tB";
    assert_eq!(scripts(&format!("RUN {several}\nRUN <<END\none\ntwo\nEND\nRUN last")), [several, "one\ntwo", "last"]);
}

#[test]
fn a_shift_is_not_taken_for_a_heredoc() {
    assert_eq!(scripts("RUN echo $((1 << 2))\nRUN next"), ["echo $((1 << 2))", "next"]);
}

#[test]
fn an_error_after_a_heredoc_names_its_own_line() {
    let error = error_for("RUN cat <<A\ntext\nA\nCOPPY a b");
    assert!(error.starts_with("Dockerfile, line 5:"), "{error}");
}

#[test]
fn a_step_runs_with_the_stages_shell_user_and_folder() {
    let program = programs("SHELL [\"bash\", \"-c\"]\nUSER app\nWORKDIR /srv\nWORKDIR site\nRUN make").remove(0);
    assert_eq!([program.argv.join(" "), program.user, program.dir], ["bash -c make", "app", "/srv/site"]);
}

fn command_after(instructions: &str) -> String {
    let base = Defaults { command: vec!["entry".into(), "cmd".into()], entrypoint_words: 1, ..Defaults::default() };
    evaluate_on(base, instructions).unwrap().1.command.join(" ")
}

#[test]
fn a_new_cmd_keeps_the_images_entry_point() {
    assert_eq!(command_after("CMD serve"), "entry /bin/sh -c serve");
}

#[test]
fn a_new_entry_point_drops_only_the_images_cmd() {
    assert_eq!(command_after("ENTRYPOINT [\"new\"]"), "new");
    assert_eq!(command_after("CMD [\"own\"]\nENTRYPOINT [\"new\"]"), "new own");
}

#[test]
fn an_empty_entry_point_removes_the_images() {
    assert_eq!(command_after("ENTRYPOINT []\nRUN cat <<A\ntext\nA\nCMD [\"own\"]"), "own");
    assert_eq!(command_after("ENTRYPOINT [\"\"]\nCMD [\"own\"]"), "own");
}

#[test]
fn the_first_exposed_tcp_port_is_the_functions() {
    assert_eq!(defaults_after("EXPOSE 53/udp 3000/tcp\nEXPOSE 9229").port, Some(3000));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (instruction, name) in [
        ("ONBUILD RUN true", "ONBUILD"),
        ("COPY --parents a b", "`COPY --parents`"),
        ("RUN --network=none true", "`RUN --network`"),
        ("RUN --mount=type=secret,id=a true", "`--mount=type=secret`"),
        ("ADD https://example.com/a /", "ADD of a URL"),
        ("ADD a.tar.gz /", "archive"),
        ("COPY --chmod=+x a b", "`--chmod=+x`"),
        ("ENV A=${B%.*}", "`%` in `${B...}`"),
    ] {
        let error = error_for(instruction);
        assert!(error.contains("line 2") && error.contains(name) && error.contains("not supported"), "{error}");
    }
}

#[test]
fn the_plan_names_what_has_no_effect() {
    let decisions = read("FROM base\nHEALTHCHECK CMD true").decisions().unwrap();
    assert_eq!((decisions[1].subject, &*decisions[1].choice), ("no effect", "HEALTHCHECK CMD true"));
}

#[test]
fn the_plan_names_the_image_that_an_argument_chooses() {
    let decisions = read("ARG V=3.13\nFROM python:${V}").decisions().unwrap();
    assert_eq!((decisions[1].subject, &*decisions[1].choice), ("image", "python:3.13"));
}

#[test]
fn the_plan_names_an_image_that_is_copied_from() {
    let decisions = read("FROM base AS builder\nCOPY --from=bulder a b").decisions().unwrap();
    assert!(decisions[1].choice.starts_with("bulder, to copy from"), "{decisions:?}");
}

#[test]
fn a_target_stage_is_built_in_place_of_the_last() {
    let dockerfile = read_target("FROM a AS live\nFROM b AS test", "", Some("live"), &[]).unwrap();
    assert_eq!(dockerfile.images("amd64").unwrap(), ["a"]);
}

#[test]
fn what_cannot_be_built_is_refused_as_the_file_is_read() {
    for (line, advice) in [
        ("CMD ['python3', 'a.py']", "double quotes"),
        ("ADD https://example.com/a /a", "download it"),
        ("COPY --chmod=+x a b", "as a number"),
    ] {
        let error = read_with(&format!("FROM a AS builder\nFROM b\n{line}"), "", &[]).unwrap_err();
        assert!(error.contains("line 3") && error.contains(advice), "{error}");
    }
}

fn skips_sync(sync: &str, command: &str) -> bool {
    let decisions = read(&format!("FROM base\nRUN {sync}\nCMD {command}")).decisions().unwrap();
    let mut plan = Plan { decisions, ..Plan::default() };
    skip_repeated_sync(&mut plan, "Dockerfile");
    plan.env.contains_key("UV_NO_SYNC")
}

#[test]
fn uv_run_does_not_repeat_the_builds_install() {
    assert!(skips_sync("uv sync --locked", r#"["uv", "run", "serve"]"#));
}

#[test]
fn uv_run_still_installs_what_the_build_has_not() {
    assert!(!skips_sync("uv sync --no-install-project", "uv run serve"));
    assert!(!skips_sync("uv sync", "uv run --extra web serve"));
}

fn left_out<'a>(ignored: &str, paths: &[&'a str]) -> Vec<&'a str> {
    let dockerfile = read_with("FROM base", ignored, &[]).unwrap();
    paths
        .iter()
        .copied()
        .filter(|path| dockerfile.can_leave_out(Path::new(path.trim_end_matches('/')), path.ends_with('/')))
        .collect()
}

#[test]
fn an_ignore_pattern_starts_from_the_top() {
    assert_eq!(
        left_out("*.md\r\n/out/\n**/*.log", &["a.md", "d/a.md", "out/", "d/a.log"]),
        ["a.md", "out/", "d/a.log"]
    );
}

#[test]
fn an_exception_takes_a_file_out_of_an_ignored_folder() {
    let paths = ["Dockerfile", "docs/", "src/", "src/a.py", "src/b.txt"];
    assert_eq!(left_out("*\n!src/*.py", &paths), ["docs/", "src/b.txt"]);
}

#[test]
fn a_digest_depends_on_content_and_not_on_time() {
    let digest = |text: &str, mtime| {
        let mut header =
            crate::tar_header::HeaderFields { mtime, ..Default::default() }.header(tar::EntryType::Regular, 1);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, "file", text.as_bytes()).unwrap();
        content_digest(tar.into_inner().unwrap().as_slice()).unwrap()
    };
    assert_eq!(digest("a", 1), digest("a", 2));
    assert_ne!(digest("a", 1), digest("b", 1));
}
