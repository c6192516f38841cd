//! Removes quotes and replaces variables in an instruction's arguments, by Docker's rules.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

/// A few lines that each double a variable could otherwise fill all memory.
pub const MAX_EXPANDED_BYTES: usize = 64 << 10;
/// How deeply defaults such as `${A:-${B:-c}}` may nest.
const MAX_DEPTH: usize = 16;

/// Splits `text` at white space that is neither quoted nor escaped. The words keep their quotes.
pub fn split_words(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_separator = |character: char| {
        match character {
            _ if is_escaped => is_escaped = false,
            _ if Some(character) == quote => quote = None,
            _ if character == escape && quote != Some('\'') => is_escaped = true,
            '"' | '\'' if quote.is_none() => quote = Some(character),
            _ => return quote.is_none() && character.is_whitespace(),
        }
        false
    };
    text.split(is_separator).filter(|word| !word.is_empty()).collect()
}

/// The variables that an instruction sees.
pub struct Expander {
    pub variables: BTreeMap<String, String>,
    pub escape: char,
}

impl Expander {
    pub fn word(&self, text: &str) -> Result<String, String> {
        Reader { expander: self, rest: text.chars().peekable(), has_quotes: true }.read_until(None, 0)
    }

    /// Expands the content of a heredoc, in which quotes are ordinary characters.
    pub fn heredoc(&self, text: &str) -> Result<String, String> {
        Reader { expander: self, rest: text.chars().peekable(), has_quotes: false }.read_until(None, 0)
    }
}

struct Reader<'a> {
    expander: &'a Expander,
    rest: Peekable<Chars<'a>>,
    has_quotes: bool,
}

impl Reader<'_> {
    /// Expands the text up to the character `end`, or else all of it.
    fn read_until(&mut self, end: Option<char>, depth: usize) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err("its variables are nested too deeply".into());
        }
        let escape = self.expander.escape;
        let is_quoted = end == Some('"') || !self.has_quotes;
        let mut output = String::new();
        loop {
            match self.rest.next() {
                next if next == end => return Ok(output),
                None => return Err(format!("a closing {} is missing", end.unwrap_or_default())),
                Some('$') => output += &self.read_variable(depth)?,
                Some('"') if !is_quoted => output += &self.read_until(Some('"'), depth + 1)?,
                Some('\'') if !is_quoted => output.extend(self.rest.by_ref().take_while(|&next| next != '\'')),
                Some(character) if character == escape => {
                    let is_special = |&next: &char| !is_quoted || next == '$' || next == escape || Some(next) == end;
                    output.push(self.rest.next_if(is_special).unwrap_or(escape));
                }
                Some(character) => output.push(character),
            }
            if output.len() > MAX_EXPANDED_BYTES {
                return Err(format!("it expands to more than {}KiB", MAX_EXPANDED_BYTES >> 10));
            }
        }
    }

    /// Reads what follows a `$`, and returns its value.
    fn read_variable(&mut self, depth: usize) -> Result<String, String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.rest.next_if(|&next| next.is_alphanumeric() || next == '_')).collect();
        let value = self.expander.variables.get(&name).cloned();
        if !has_braces {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }

        // After a colon, an empty variable counts as one that is not set.
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !has_colon || !value.is_empty());
        match self.rest.next() {
            Some('}') => Ok(value.unwrap_or_default()),
            Some('-') => Ok(value.unwrap_or(self.read_until(Some('}'), depth + 1)?)),
            Some('+') => {
                let alternative = self.read_until(Some('}'), depth + 1)?;
                Ok(if value.is_some() { alternative } else { String::new() })
            }
            Some('?') => {
                let message = self.read_until(Some('}'), depth + 1)?;
                value.ok_or_else(|| format!("{name} must be set under [env]: {message}"))
            }
            Some(other) => Err(format!("`{other}` in `${{{name}...}}` is not supported; do this in a `RUN`")),
            None => Err("a closing } is missing".into()),
        }
    }
}
