//! `hearth org` manages orgs and their quotas, and `hearth key` manages API keys.

use hearth_engine::setup::progress;
use hearth_model::config::values::{Count, Size};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns, fields, plain};
use super::rules::EgressListFlags;

#[derive(clap::Subcommand)]
pub enum OrgCommand {
    /// Create an org, and print its first key
    Create {
        /// The org's name
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the orgs
    #[command(visible_alias = "ls")]
    List(Format),
    /// Show an org's egress lists, AWS role, quotas and usage
    Show {
        /// The org's name
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Change an org's egress lists, role or quotas; each list that you give replaces the old list
    Set {
        /// The org
        name: String,
        #[command(flatten)]
        lists: EgressListFlags,
        /// The role with which the org reads `aws-sm:` secrets and signs requests to AWS; or `none`
        #[arg(long, value_name = "ARN")]
        aws_role: Option<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        quotas: Quotas,
    },
}

#[derive(clap::Args)]
#[command(next_help_heading = "Quotas; `none` removes a quota")]
pub struct Quotas {
    /// The number of live sandboxes on each host
    #[arg(long, value_name = "N", value_parser = parse_quota::<Count<1, 1_000_000>>)]
    sandboxes: Option<Value>,
    /// The total `memory` of those sandboxes, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_quota::<Size<{ 64 << 20 }>>)]
    memory: Option<Value>,
    /// The space that the org may use in the store
    #[arg(long, value_name = "SIZE", value_parser = parse_quota::<Size<0>>)]
    storage: Option<Value>,
    /// The number of requests per second on each host
    #[arg(long, value_name = "N", value_parser = parse_quota::<Count<1, 1_000_000>>)]
    request_rate: Option<Value>,
}

/// Parses a quota into JSON, and checks that the JSON is a valid `T`. The word `none` becomes null.
fn parse_quota<T: DeserializeOwned>(text: &str) -> serde_json::Result<Value> {
    let value = match text.parse::<u64>() {
        Ok(number) => number.into(),
        Err(_) if text == "none" => Value::Null,
        Err(_) => text.into(),
    };
    serde_json::from_value::<Option<T>>(value.clone())?;
    Ok(value)
}

impl Quotas {
    /// Returns an object with the quotas whose flags were given.
    fn into_json(self) -> Value {
        let all = [
            ("sandboxes", self.sandboxes),
            ("memory", self.memory),
            ("storage", self.storage),
            ("request_rate", self.request_rate),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

#[derive(clap::Args)]
pub struct Keys {
    /// Manage another org's keys; only the operator may do this
    #[arg(long, global = true)]
    org: Option<String>,
    #[command(subcommand)]
    command: KeyCommand,
}

#[derive(clap::Subcommand)]
enum KeyCommand {
    /// Create a key, and print it
    Create {
        /// A name that says what the key is for
        #[arg(long)]
        name: Option<String>,
        /// Let the key do nothing but invoke these functions
        #[arg(long = "function", value_name = "NAME,...", value_delimiter = ',')]
        functions: Option<Vec<String>>,
        #[command(flatten)]
        format: Format,
    },
    /// List the keys' ids and names
    #[command(visible_alias = "ls")]
    List(Format),
    /// Make a key stop working
    #[command(visible_alias = "rm")]
    Revoke {
        /// The key's id, as `hearth key list` shows it
        id: String,
    },
}

fn show_key(created: &Value, format: Format) -> anyhow::Result<()> {
    progress("keep this key: it is not shown again");
    format.show(created, || format!("{}\n", plain(&created["api_key"])))
}

impl OrgCommand {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Create { name, format } => show_key(&client.post("/v1/orgs", &json!({"name": name})).await?, format),
            Self::List(format) => {
                let list = client.get("/v1/orgs").await?;
                format.show(&list, || columns(&list, ["name", "quotas", "usage", "egress", "aws_role"]))
            }
            Self::Show { name, format } => {
                let org = client.get(&format!("/v1/orgs/{}", encoded(&name))).await?;
                format.show(&org, || fields(&org))
            }
            Self::Set { name, lists, aws_role, format, quotas } => {
                let mut body = json!({"egress": lists.to_json(), "quotas": quotas.into_json()});
                if let Some(role) = aws_role {
                    body["aws_role"] = if role == "none" { Value::Null } else { role.into() };
                }
                let org = client.patch(&format!("/v1/orgs/{}", encoded(&name)), &body).await?;
                format.show(&org, || fields(&org))
            }
        }
    }
}

impl Keys {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let query = self.org.map(|org| format!("?org={}", encoded(&org))).unwrap_or_default();
        match self.command {
            KeyCommand::Create { name, functions, format } => {
                let body = json!({"name": name, "functions": functions});
                show_key(&client.post(&format!("/v1/keys{query}"), &body).await?, format)
            }
            KeyCommand::List(format) => {
                let list = client.get(&format!("/v1/keys{query}")).await?;
                format.show(&list, || columns(&list, ["id", "name", "operator", "functions", "created_at"]))
            }
            KeyCommand::Revoke { id } => client.delete(&format!("/v1/keys/{}{query}", encoded(&id))).await,
        }
    }
}
