//! Works on a Dockerfile's raw text, where the parser gives too little: continued lines, the heredocs of `RUN`,
//! and `ENTRYPOINT []`.

use std::collections::BTreeMap;
use std::ops::Range;

use parse_dockerfile::{Command, Instruction, RunInstruction, parse_iter};

use super::MAX_INSTRUCTIONS;
use super::expand::split_words;

const MAX_TITLE_CHARS: usize = 200;
const MAX_HEREDOCS_PER_LINE: usize = 16;

/// What a `RUN` with heredocs runs.
#[derive(Debug)]
pub enum Script {
    /// The instruction is only a heredoc, and this is its content.
    Content(String),
    /// A command line, followed by its heredocs as a shell reads them.
    WithHeredocs(String),
}

/// Returns the character that continues a line, which a directive at the top of the file can change.
pub fn escape_character(content: &str) -> char {
    let mut directives = content.lines().map_while(|line| line.strip_prefix('#')?.split_once('='));
    let has_backtick =
        directives.any(|(name, value)| name.trim().eq_ignore_ascii_case("escape") && value.trim() == "`");
    if has_backtick { '`' } else { '\\' }
}

pub fn offset_of(instruction: &Instruction<'_>) -> usize {
    let keyword = match instruction {
        Instruction::Add(add) => &add.add,
        Instruction::Arg(arg) => &arg.arg,
        Instruction::Cmd(cmd) => &cmd.cmd,
        Instruction::Copy(copy) => &copy.copy,
        Instruction::Entrypoint(entrypoint) => &entrypoint.entrypoint,
        Instruction::Env(env) => &env.env,
        Instruction::Expose(expose) => &expose.expose,
        Instruction::Healthcheck(healthcheck) => &healthcheck.healthcheck,
        Instruction::Onbuild(onbuild) => &onbuild.onbuild,
        Instruction::Run(run) => &run.run,
        Instruction::Shell(shell) => &shell.shell,
        Instruction::Stopsignal(stopsignal) => &stopsignal.stopsignal,
        Instruction::User(user) => &user.user,
        Instruction::Volume(volume) => &volume.volume,
        Instruction::Workdir(workdir) => &workdir.workdir,
        // The others never fail, and are never shown.
        _ => return 0,
    };
    keyword.span.start
}

/// Joins the first line of `text` with those that continue it, leaving out comments. Also returns how many bytes of
/// `text` that has taken.
pub fn join_continued(text: &str, escape: char) -> (String, usize) {
    let mut joined = String::new();
    let mut length = 0;
    for line in text.split_inclusive('\n') {
        let is_skipped = length > 0 && (line.trim().is_empty() || line.trim_start().starts_with('#'));
        length += line.len();
        match line.trim_end().strip_suffix(escape) {
            _ if is_skipped => {}
            Some(start) => joined += start,
            None => {
                joined += line.trim_end();
                break;
            }
        }
    }
    (joined, length)
}

/// Returns the start of the instruction at `offset`, on one line.
pub fn title(content: &str, offset: usize, escape: char) -> String {
    let (line, _) = join_continued(&content[offset..], escape);
    line.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_TITLE_CHARS).collect()
}

/// Returns `content` with placeholders for what the parser cannot read, and what each `RUN` with heredocs runs, by its
/// offset.
pub fn make_parseable(content: &str, escape: char) -> (String, BTreeMap<usize, Script>) {
    let mut parseable = content.to_owned();
    let mut scripts = BTreeMap::new();
    let mut searched_to = 0;
    // The parser would take a heredoc's lines for instructions, so it starts anew after each one.
    loop {
        let Some(HeredocRun { offset, command, script }) = next_heredoc_run(&parseable, searched_to, escape) else {
            let Some(bracket) = refused_empty_entrypoint(&parseable) else { break };
            parseable.replace_range(bracket..=bracket, "_");
            searched_to = bracket;
            continue;
        };
        let blanks = parseable[command.clone()].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' });
        let placeholder: String = " :".chars().chain(blanks.skip(2)).collect();
        searched_to = command.end;
        parseable.replace_range(command, &placeholder);
        scripts.insert(offset, script);
    }
    (parseable, scripts)
}

/// If the parser stops at `ENTRYPOINT []`, which Docker allows, returns the offset of the opening bracket.
fn refused_empty_entrypoint(content: &str) -> Option<usize> {
    let error = parse_iter(content).ok()?.take(MAX_INSTRUCTIONS).find_map(Result::err)?;
    let offset = offset_of_line(content, error.line());
    let line = content[offset..].lines().next()?;
    let is_empty_entrypoint = line.split_whitespace().collect::<String>().eq_ignore_ascii_case("ENTRYPOINT[]");
    Some(offset + line.find('[').filter(|_| is_empty_entrypoint)?)
}

/// Returns where a line begins. The first has the number 1.
pub fn offset_of_line(content: &str, number: usize) -> usize {
    content.split_inclusive('\n').take(number.saturating_sub(1)).map(str::len).sum()
}

/// A `RUN` that has heredocs.
struct HeredocRun {
    offset: usize,
    /// Where its command line and its heredocs are.
    command: Range<usize>,
    script: Script,
}

fn next_heredoc_run(content: &str, searched_to: usize, escape: char) -> Option<HeredocRun> {
    let instructions = parse_iter(content).ok()?.map_while(Result::ok).take(MAX_INSTRUCTIONS);
    instructions.filter(|instruction| offset_of(instruction) >= searched_to).find_map(|instruction| {
        let Instruction::Run(RunInstruction { run, options, arguments: Command::Shell(_), .. }) = instruction else {
            return None;
        };
        let start = options.last().map_or(run.span.end, |flag| flag.span().end);
        let (script, length) = read_script(&content[start..], escape)?;
        Some(HeredocRun { offset: run.span.start, command: start..start + length, script })
    })
}

/// Reads a command line and its heredocs from the start of `text`, and also returns their length. Returns `None` if the
/// line has no heredoc that ends.
fn read_script(text: &str, escape: char) -> Option<(Script, usize)> {
    let (line, line_length) = join_continued(text, escape);
    // A space may follow the operator.
    let unspaced = line.replace("<< ", "<<").replace("<<- ", "<<-");
    let words = split_words(&unspaced, escape);
    let markers = words.iter().filter_map(|word| word.trim_start_matches(char::is_numeric).strip_prefix("<<"));

    let mut length = line_length;
    let mut content = String::new();
    for marker in markers.filter(|marker| !marker.contains('<')).take(MAX_HEREDOCS_PER_LINE) {
        let strips_tabs = marker.starts_with('-');
        let end_word = marker.trim_start_matches('-').replace(['"', '\''], "");
        let mut lines = text[length..].split_inclusive('\n');
        loop {
            let line = lines.next()?;
            length += line.len();
            let line = if strips_tabs { line.trim_start_matches('\t') } else { line };
            if line.trim_end_matches('\n') == end_word {
                break;
            }
            content += line;
        }
    }

    match words.len() {
        _ if length == line_length => None,
        1 => Some((Script::Content(content), length)),
        _ => Some((Script::WithHeredocs(format!("{line}\n{}", &text[line_length..length])), length)),
    }
}
