//! Parses the body of `PATCH /v1/orgs/{name}`, and applies it to an org's settings.

use hearth_db::{OrgSettings, Quotas};
use hearth_engine::error::{Code, Result};
use hearth_gateway::Patterns;
use hearth_model::config::values::{Count, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

const MAX_ARN_BYTES: usize = 2048;
const MIN_MEMORY_QUOTA_BYTES: u64 = 64 << 20;

/// A field of a change. It is `None` if it was left out, and `Some(None)` if it was null, which clears the setting.
type Clearable<T> = Option<Option<T>>;

/// Deserializes a [`Clearable`] field that is present. By itself, serde would treat a null as if it were left out.
fn clearable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(field: D) -> std::result::Result<Clearable<T>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// The egress lists that apply to all of an org's sandboxes.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OrgEgress {
    pub allow: Option<Patterns>,
    pub deny: Option<Patterns>,
}

/// A change to an org. Whatever is left out stays as it is.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OrgChange {
    egress: OrgEgress,
    /// The ARN of the org's role in AWS. A null removes the role.
    #[serde(deserialize_with = "clearable")]
    aws_role: Clearable<String>,
    quotas: QuotaChange,
}

impl OrgChange {
    pub fn check(&self) -> Result<()> {
        match &self.aws_role {
            Some(Some(arn)) if !is_role_arn(arn) => {
                Err(Code::Invalid
                    .because("`aws_role` is an ARN such as \"arn:aws:iam::123456789012:role/NAME\", or null"))
            }
            _ => Ok(()),
        }
    }

    pub fn apply(self, settings: &mut OrgSettings) {
        if let Some(allow) = self.egress.allow {
            settings.egress.allow = allow;
        }
        if let Some(deny) = self.egress.deny {
            settings.egress.deny = deny;
        }
        if let Some(role) = self.aws_role {
            settings.aws_role = role;
        }
        self.quotas.apply(&mut settings.quotas);
    }
}

fn is_role_arn(arn: &str) -> bool {
    arn.starts_with("arn:")
        && arn.contains(":role/")
        && arn.len() <= MAX_ARN_BYTES
        && arn.bytes().all(|byte| byte.is_ascii_graphic())
}

/// A change to an org's quotas. A quota that is left out stays as it is, and a null removes the quota.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct QuotaChange {
    #[serde(deserialize_with = "clearable")]
    sandboxes: Clearable<Count<1, 1_000_000>>,
    #[serde(deserialize_with = "clearable")]
    memory: Clearable<Size<MIN_MEMORY_QUOTA_BYTES>>,
    #[serde(deserialize_with = "clearable")]
    storage: Clearable<Size<0>>,
    #[serde(deserialize_with = "clearable")]
    request_rate: Clearable<Count<1, 1_000_000>>,
}

impl QuotaChange {
    fn apply(self, quotas: &mut Quotas) {
        if let Some(sandboxes) = self.sandboxes {
            quotas.sandboxes = sandboxes.map(|count| count.0 as u64);
        }
        if let Some(memory) = self.memory {
            quotas.memory = memory.map(|size| size.0);
        }
        if let Some(storage) = self.storage {
            quotas.storage = storage.map(|size| size.0);
        }
        if let Some(request_rate) = self.request_rate {
            quotas.request_rate = request_rate.map(|count| count.0 as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn sandbox_quota_after(change: Value) -> Option<u64> {
        let mut quotas = Quotas { sandboxes: Some(5), ..Quotas::default() };
        QuotaChange::deserialize(change).unwrap().apply(&mut quotas);
        quotas.sandboxes
    }

    #[test]
    fn a_quota_that_is_left_out_stays() {
        assert_eq!(sandbox_quota_after(json!({"request_rate": 1})), Some(5));
    }

    #[test]
    fn a_null_removes_a_quota() {
        assert_eq!(sandbox_quota_after(json!({"sandboxes": null})), None);
    }
}
