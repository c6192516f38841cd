//! The flags that give egress lists.

use anyhow::Context;
use hearth_gateway::Pattern;
use serde_json::{Value, json};

/// `None` for the word `none`.
#[derive(Clone)]
struct Entry(Option<Pattern>);

fn entry(text: &str) -> Result<Entry, String> {
    if text == "none" { Ok(Entry(None)) } else { text.parse().map(Some).map(Entry) }
}

#[derive(clap::Args)]
pub struct Lists {
    /// The hosts that may be reached: HOST, *.DOMAIN or a range, each with an optional :PORT; or `none`
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', value_parser = entry)]
    allow: Vec<Entry>,
    /// The hosts that may not, whatever is allowed; or `none`
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', value_parser = entry)]
    deny: Vec<Entry>,
}

/// Has only the lists that were given.
fn given<const N: usize>(lists: [(&str, &[Entry]); N]) -> Value {
    let lists = lists.into_iter().filter(|(_, entries)| !entries.is_empty());
    lists.map(|(name, entries)| (name, json!(entries.iter().flat_map(|entry| &entry.0).collect::<Vec<_>>()))).collect()
}

impl Lists {
    pub fn to_json(&self) -> Value {
        given([("allow", &self.allow), ("deny", &self.deny)])
    }
}

#[derive(clap::Args)]
pub struct Rules {
    #[command(flatten)]
    lists: Lists,
    /// The hosts whose TLS is never read, although a credential's `*.DOMAIN` covers them; or `none`
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', value_parser = entry)]
    no_intercept: Vec<Entry>,
    /// A credential, with the keys of [[credential]]: host=api.example.com,secret=NAME,env=API_KEY; may be repeated; or `none`
    #[arg(long = "credential", value_name = "KEY=VALUE,...", value_parser = credential)]
    credentials: Vec<Value>,
}

fn credential(text: &str) -> anyhow::Result<Value> {
    if text == "none" {
        return Ok(Value::Null);
    }
    let field = |pair| {
        let (key, value) =
            super::sandbox::pair(pair).context("commas part the keys, and spaces the methods: 'methods=GET POST'")?;
        let value = match &*key {
            "methods" => value.split_whitespace().collect(),
            "port" | "required" => value.parse().unwrap_or(value.into()),
            _ => value.into(),
        };
        anyhow::Ok((key, value))
    };
    let fields = Value::Object(text.split(',').map(field).collect::<anyhow::Result<_>>()?);
    serde_json::from_value::<hearth_gateway::Credential>(fields.clone())?;
    Ok(fields)
}

impl Rules {
    pub fn add_to(&self, body: &mut Value) {
        body["egress"] =
            given([("allow", &self.lists.allow), ("deny", &self.lists.deny), ("no_intercept", &self.no_intercept)]);
        if !self.credentials.is_empty() {
            body["credentials"] = self.credentials.iter().filter(|credential| !credential.is_null()).cloned().collect();
        }
    }
}
