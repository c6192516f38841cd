//! `hearth org` and `hearth key`.

use hearth_engine::setup::progress;
use hearth_model::config::values::{Count, Size};
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns, fields, plain};
use super::rules::Lists;

#[derive(clap::Subcommand)]
pub enum OrgCommand {
    /// Make an org, and print its first key
    Create {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the orgs
    #[command(visible_alias = "ls")]
    List(Format),
    /// Show an org's egress lists, its role in AWS, its quotas and what it uses
    Show {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Change an org's egress lists, role or quotas; a list that is given replaces the old one
    Set {
        /// The org
        name: String,
        #[command(flatten)]
        lists: Lists,
        /// The role under which its `aws-sm:` secrets are read; or `none`
        #[arg(long, value_name = "ARN")]
        aws_role: Option<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        quotas: Quotas,
    },
}

#[derive(clap::Args)]
#[command(next_help_heading = "Quotas; `none` removes one")]
pub struct Quotas {
    /// Live sandboxes on each host
    #[arg(long, value_name = "N", value_parser = quota::<Count<1, 1_000_000>>)]
    sandboxes: Option<Value>,
    /// The sum of their `memory`, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = quota::<Size<{ 64 << 20 }>>)]
    memory: Option<Value>,
    /// What it may keep in the store
    #[arg(long, value_name = "SIZE", value_parser = quota::<Size<0>>)]
    storage: Option<Value>,
    /// Requests a second on each host
    #[arg(long, value_name = "N", value_parser = quota::<Count<1, 1_000_000>>)]
    request_rate: Option<Value>,
}

fn quota<T: DeserializeOwned>(text: &str) -> serde_json::Result<Value> {
    let value = if text == "none" { Value::Null } else { text.parse::<u64>().map_or(text.into(), Into::into) };
    serde_json::from_value::<Option<T>>(value.clone()).map(|_| value)
}

impl Quotas {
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
    /// For the operator: another org's keys
    #[arg(long, global = true)]
    org: Option<String>,
    #[command(subcommand)]
    command: KeyCommand,
}

#[derive(clap::Subcommand)]
enum KeyCommand {
    /// Make a key, and print it
    Create {
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        /// Let it only invoke these functions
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
    Revoke { id: String },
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
                aws_role
                    .into_iter()
                    .for_each(|role| body["aws_role"] = json!(Some(role).filter(|role| role != "none")));
                let org = client.patch(&format!("/v1/orgs/{}", encoded(&name)), &body).await?;
                format.show(&org, || fields(&org))
            }
        }
    }
}

impl Keys {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let org = self.org.map(|org| format!("?org={}", encoded(&org))).unwrap_or_default();
        match self.command {
            KeyCommand::Create { name, functions, format } => show_key(
                &client.post(&format!("/v1/keys{org}"), &json!({"name": name, "functions": functions})).await?,
                format,
            ),
            KeyCommand::List(format) => {
                let list = client.get(&format!("/v1/keys{org}")).await?;
                format.show(&list, || columns(&list, ["id", "name", "operator", "functions", "created_at"]))
            }
            KeyCommand::Revoke { id } => {
                client.json(client.request(Method::DELETE, &format!("/v1/keys/{}{org}", encoded(&id)))).await
            }
        }
    }
}
