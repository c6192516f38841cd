//! Reads sudo's command line, and chooses the variables that the command gets.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Order;

const USAGE: &str = "usage: sudo [-EHinSs] [-u USER] [-D FOLDER] [--preserve-env=NAMES] [NAME=VALUE]... COMMAND\n";
/// The variables that a command gets without `-E`, besides those that begin with `LC_`.
const KEPT_VARIABLES: [&str; 8] = ["COLORTERM", "DISPLAY", "LANG", "LANGUAGE", "LS_COLORS", "PATH", "TERM", "TZ"];
/// The variables that describe the caller, and so are not kept even with `-E`.
const CALLERS_VARIABLES: [&str; 3] = ["HOME", "LOGNAME", "USER"];
/// Each long option, with its letter.
const LONG_OPTIONS: [(&str, char); 15] = [
    ("chdir", 'D'),
    ("help", 'h'),
    ("list", 'l'),
    ("login", 'i'),
    ("non-interactive", 'n'),
    ("preserve-env", 'E'),
    ("prompt", 'p'),
    ("remove-timestamp", 'K'),
    ("reset-timestamp", 'k'),
    ("set-home", 'H'),
    ("shell", 's'),
    ("stdin", 'S'),
    ("user", 'u'),
    ("validate", 'v'),
    ("version", 'V'),
];
const OPTIONS_WITH_VALUE: [char; 3] = ['D', 'p', 'u'];

type Variables = Vec<(OsString, OsString)>;

/// What a command line asks for.
pub enum Task {
    Run(Order),
    Print(&'static str),
}

#[derive(Default)]
struct Options {
    user: Option<String>,
    dir: Option<PathBuf>,
    keeps_all_variables: bool,
    kept_variables: Vec<String>,
    uses_shell: bool,
    needs_no_command: bool,
    is_login: bool,
    /// What to print if there is no command.
    answer: Option<&'static str>,
}

pub fn parse(arguments: Vec<OsString>, callers_env: Variables) -> Result<Task, String> {
    let mut words = VecDeque::from(arguments);
    let mut options = Options::default();
    while let Some(word) = words.pop_front_if(|word| word.as_bytes().starts_with(b"-"))
        && word != "--"
    {
        options.read(&word.to_string_lossy(), &mut words)?;
    }

    let mut env = options.variables(callers_env);
    while let Some(assignment) = words.front().and_then(|word| split_assignment(word)) {
        env.push(assignment);
        words.pop_front();
    }

    let argv = if options.uses_shell { in_shell(words.into(), options.is_login) } else { words.into() };
    // Scripts ask `sudo -l COMMAND` whether they may run the command, which must not run it.
    if let Some(answer) = options.answer {
        return Ok(Task::Print(answer));
    }
    if argv.is_empty() {
        return if options.needs_no_command { Ok(Task::Print("")) } else { Err(USAGE.trim_end().into()) };
    }
    let own_dir = if options.is_login { None } else { std::env::current_dir().ok() };
    let dir = options.dir.map(|dir| std::path::absolute(&dir).unwrap_or(dir)).or(own_dir);
    Ok(Task::Run(Order { argv, env, user: options.user.unwrap_or("root".into()), dir }))
}

impl Options {
    /// Reads a word that begins with a hyphen, and takes its value from `rest` if it needs one.
    fn read(&mut self, word: &str, rest: &mut VecDeque<OsString>) -> Result<(), String> {
        let mut next_word = || rest.pop_front().map(|word| word.to_string_lossy().into_owned());
        if let Some(long) = word.strip_prefix("--") {
            let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value.into())));
            let (_, letter) = LONG_OPTIONS.iter().find(|(known, _)| *known == name).ok_or_else(|| unknown(word))?;
            let value = if OPTIONS_WITH_VALUE.contains(letter) { value.or_else(next_word) } else { value };
            return self.set(*letter, value);
        }
        for (position, letter) in word.char_indices().skip(1) {
            if OPTIONS_WITH_VALUE.contains(&letter) {
                let attached = &word[position + 1..];
                return self.set(letter, if attached.is_empty() { next_word() } else { Some(attached.into()) });
            }
            self.set(letter, None)?;
        }
        Ok(())
    }

    fn set(&mut self, letter: char, value: Option<String>) -> Result<(), String> {
        match (letter, value) {
            ('u', Some(user)) => self.user = Some(user.trim_start_matches('#').into()),
            ('D', Some(dir)) => self.dir = Some(dir.into()),
            ('u' | 'D', None) => return Err(format!("-{letter} needs a value")),
            ('E', Some(names)) => self.kept_variables.extend(names.split(',').map(String::from)),
            ('E', None) => self.keeps_all_variables = true,
            ('i' | 's', _) => {
                self.uses_shell = true;
                self.is_login |= letter == 'i';
            }
            ('h', _) => self.answer = Some(USAGE),
            ('l', _) => self.answer = Some("(ALL) NOPASSWD: ALL\n"),
            ('V', _) => self.answer = Some("Hearth's sudo\n"),
            ('k' | 'K' | 'v', _) => self.needs_no_command = true,
            // There is never a password, and `HOME` is always set.
            ('H' | 'n' | 'p' | 'S', _) => {}
            _ => return Err(unknown(&format!("-{letter}"))),
        }
        Ok(())
    }

    /// Returns those of the caller's variables that the command gets, and those that tell it who the caller is.
    fn variables(&self, callers_env: Variables) -> Variables {
        let mut env = vec![
            ("SUDO_UID".into(), rustix::process::getuid().as_raw().to_string().into()),
            ("SUDO_GID".into(), rustix::process::getgid().as_raw().to_string().into()),
        ];
        for (name, value) in callers_env {
            let text = name.to_string_lossy();
            let is_usual = KEPT_VARIABLES.contains(&&*text) || text.starts_with("LC_");
            let is_asked_for = self.kept_variables.iter().any(|kept| *kept == text)
                || (self.keeps_all_variables && !CALLERS_VARIABLES.contains(&&*text));
            if is_usual || is_asked_for {
                env.push((name, value));
            } else if name == "USER" {
                env.push(("SUDO_USER".into(), value));
            }
        }
        env
    }
}

fn unknown(option: &str) -> String {
    format!("Hearth's sudo has no option {option}\n{}", USAGE.trim_end())
}

/// Splits `NAME=VALUE`. A path with `=` in it is a command instead.
fn split_assignment(word: &OsStr) -> Option<(OsString, OsString)> {
    let bytes = word.as_bytes();
    let (name, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'=')?);
    let is_name = !name.is_empty() && !name.contains(&b'/');
    is_name.then(|| (OsStr::from_bytes(name).into(), OsStr::from_bytes(&rest[1..]).into()))
}

/// Returns the command line of a shell that runs `command`, or that is interactive if `command` is empty.
fn in_shell(command: Vec<OsString>, is_login: bool) -> Vec<OsString> {
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let mut argv = vec![shell.into()];
    if is_login {
        argv.push("-l".into());
    }
    if !command.is_empty() {
        argv.extend(["-c", "\"$@\"", shell].map(OsString::from));
        argv.extend(command);
    }
    argv
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order_of(line: &str) -> Order {
        let env = [("TOKEN", "t"), ("TERM", "xterm"), ("HOME", "/home/user")];
        let env = env.map(|(name, value)| (name.into(), value.into()));
        match parse(line.split(' ').map(OsString::from).collect(), env.into()) {
            Ok(Task::Run(order)) => order,
            _ => panic!("`sudo {line}` runs nothing"),
        }
    }

    fn names_in(order: &Order) -> Vec<&str> {
        order.env.iter().filter_map(|(name, _)| name.to_str()).filter(|name| !name.starts_with("SUDO_")).collect()
    }

    #[test]
    fn a_user_can_be_named_in_each_usual_way() {
        for line in ["-u ann id", "-uann id", "-Hu ann id", "--user ann id", "--user=ann -- id"] {
            let order = order_of(line);
            assert_eq!((&*order.user, order.argv), ("ann", vec!["id".into()]), "{line}");
        }
    }

    #[test]
    fn asking_whether_a_command_is_allowed_does_not_run_it() {
        assert!(matches!(parse(vec!["-l".into(), "reboot".into()], Vec::new()), Ok(Task::Print(_))));
    }

    #[test]
    fn the_commands_own_options_are_left_alone() {
        assert_eq!(order_of("ls -u A=1").argv, ["ls", "-u", "A=1"]);
    }

    #[test]
    fn a_variable_is_dropped_unless_it_is_asked_for() {
        assert_eq!(names_in(&order_of("id")), ["TERM"]);
        assert_eq!(names_in(&order_of("-E id")), ["TOKEN", "TERM"]);
        assert_eq!(names_in(&order_of("--preserve-env=HOME A=1 id")), ["TERM", "HOME", "A"]);
    }

    #[test]
    fn an_unknown_option_is_refused_by_name() {
        let error = parse(vec!["-b".into(), "id".into()], Vec::new()).err().unwrap();
        assert!(error.contains("no option -b"), "{error}");
    }
}
