//! The flags that set egress lists and credentials. `hearth sandbox` and `hearth org` share them.

use anyhow::Context;
use hearth_gateway::Pattern;
use serde_json::{Value, json};

use super::args::name_and_value;

/// One entry of a list of hosts. The word `none`, which gives an empty list, is `None`.
#[derive(Clone)]
struct HostEntry(Option<Pattern>);

fn parse_host(text: &str) -> Result<HostEntry, String> {
    if text == "none" { Ok(HostEntry(None)) } else { text.parse().map(Some).map(HostEntry) }
}

#[derive(clap::Args)]
pub struct EgressListFlags {
    /// The hosts that may be reached: HOST, *.DOMAIN or a range, each with an optional :PORT; `none` blocks all
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', value_parser = parse_host)]
    allow: Vec<HostEntry>,
    /// The hosts that may not be reached, even if they are allowed; or `none`
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', value_parser = parse_host)]
    deny: Vec<HostEntry>,
}

/// Returns an object with the lists whose flags were given. The server leaves the other lists as they are.
fn lists_to_json<const N: usize>(lists: [(&str, &[HostEntry]); N]) -> Value {
    let mut object = json!({});
    for (name, entries) in lists {
        if !entries.is_empty() {
            let patterns: Vec<_> = entries.iter().filter_map(|entry| entry.0.as_ref()).collect();
            object[name] = json!(patterns);
        }
    }
    object
}

impl EgressListFlags {
    pub fn to_json(&self) -> Value {
        lists_to_json([("allow", &self.allow), ("deny", &self.deny)])
    }
}

#[derive(clap::Args)]
pub struct RuleFlags {
    #[command(flatten)]
    lists: EgressListFlags,
    /// The hosts whose TLS is never intercepted, even if a credential's `*.DOMAIN` covers them; or `none`
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', value_parser = parse_host)]
    no_intercept: Vec<HostEntry>,
    /// A credential, with the keys of [[credential]]: host=api.example.com,secret=NAME,env=API_KEY; a table's keys
    /// have dots, as in aws.service=s3; may be repeated; or `none`
    #[arg(long = "credential", value_name = "KEY=VALUE,...", value_parser = parse_credential)]
    credentials: Vec<Value>,
}

/// Parses `KEY=VALUE,...` into the JSON of a credential, and the word `none` into null.
fn parse_credential(text: &str) -> anyhow::Result<Value> {
    if text == "none" {
        return Ok(Value::Null);
    }

    let mut credential = json!({});
    for field in text.split(',') {
        let (key, value) =
            name_and_value(field).context("commas part the keys, and spaces the methods: 'methods=GET POST'")?;
        *field_at(&mut credential, &key)? = match key.as_str() {
            "methods" | "oauth2.scopes" | "github_app.repositories" => value.split_whitespace().collect(),
            "service" | "region" => anyhow::bail!("`{key}` is a key of the table `aws`; write `aws.{key}`"),
            "port" | "required" => value.parse().unwrap_or(value.into()),
            _ => value.into(),
        };
    }

    // This reports a mistake as a usage error, before any request is sent.
    serde_json::from_value::<hearth_gateway::Credential>(credential.clone())?;
    Ok(credential)
}

/// Returns the place of a key such as `oauth2.client_id`, and creates the tables that lead to it.
fn field_at<'a>(credential: &'a mut Value, key: &str) -> anyhow::Result<&'a mut Value> {
    let mut field = credential;
    for name in key.splitn(3, '.') {
        anyhow::ensure!(field.is_object() || field.is_null(), "`{key}` is inside a key that has a value of its own");
        field = &mut field[name];
    }
    Ok(field)
}

impl RuleFlags {
    /// Adds the rules that were given to the body of a request.
    pub fn add_to(&self, body: &mut Value) {
        body["egress"] = lists_to_json([
            ("allow", &self.lists.allow),
            ("deny", &self.lists.deny),
            ("no_intercept", &self.no_intercept),
        ]);
        if !self.credentials.is_empty() {
            body["credentials"] = self.credentials.iter().filter(|credential| !credential.is_null()).cloned().collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_none_empties_a_list_and_a_missing_flag_leaves_it_out() {
        let flags = EgressListFlags { allow: vec![parse_host("none").unwrap()], deny: Vec::new() };
        assert_eq!(flags.to_json(), json!({"allow": []}));
    }

    #[test]
    fn the_keys_of_a_credentials_table_have_dots() {
        let app = "github_app.app_id=1,github_app.installation=2,github_app.permissions.issues=write";
        let credential =
            parse_credential(&format!("host=a.test,secret=key,{app},github_app.repositories=a b")).unwrap();
        assert_eq!(credential["github_app"]["permissions"], json!({"issues": "write"}));
        assert_eq!(credential["github_app"]["repositories"], json!(["a", "b"]));
    }

    #[test]
    fn a_key_inside_a_value_is_an_error() {
        assert!(parse_credential("host=a.test,host.port=1").is_err());
    }

    #[test]
    fn a_credentials_methods_are_separated_by_spaces() {
        let credential = parse_credential("host=api.example.com,secret=key,env=KEY,methods=GET POST").unwrap();
        assert_eq!(credential["methods"], json!(["GET", "POST"]));
    }
}
