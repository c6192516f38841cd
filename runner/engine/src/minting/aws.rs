//! Finds the keys with which the gateway signs requests for AWS: those in a secret, or those of the org's role.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_credential_types::Credentials;
use hearth_gateway::Aws;
use hearth_model::clock;
use serde::Deserialize;
use serde_json::Value;

use super::Fetch;
use super::slot::{Minted, Validity};

/// Keys that do not end are looked at again after this long.
const ENDLESS_KEYS_MILLIS: i64 = 24 * 3_600_000;

/// Keys as AWS's command line prints them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PrintedKeys {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Fetch {
    pub(super) async fn aws_keys(&self, aws: &Aws) -> Result<Minted, String> {
        let keys = match (self.sources.secret(), &self.sources.aws_role) {
            (Some(json), _) => {
                parse_keys(json).map_err(|cause| format!("the secret {} {cause}", self.quoted_secret_name()))?
            }
            (None, Some(role)) => self.minter.secrets.assume_aws_role(&self.key.org, role, &aws.region).await?,
            (None, None) => {
                return Err(
                    "`aws` needs a `secret`, or the org's `aws_role`, which the operator sets with `hearth org set`"
                        .into(),
                );
            }
        };
        let now = clock::now();
        let ends = keys.expiry().map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64);
        let validity = Validity { from: now, until: ends.unwrap_or(now + ENDLESS_KEYS_MILLIS) };
        Ok(Minted { value: keys.session_token().unwrap_or_default().into(), aws_keys: Some(keys), validity })
    }
}

/// Reads the output of `aws sts`, `aws iam create-access-key` or `aws configure export-credentials`. The error goes on
/// from the secret's name, and quotes nothing of its value.
fn parse_keys(json: &str) -> Result<Credentials, &'static str> {
    let output: Value = serde_json::from_str(json).unwrap_or_default();
    let keys = PrintedKeys::deserialize(output.get("Credentials").or(output.get("AccessKey")).unwrap_or(&output))
        .map_err(|_| "is not JSON with `AccessKeyId` and `SecretAccessKey`, as `aws sts` prints it")?;

    let ends = keys.expiration.and_then(|time| time.parse::<jiff::Timestamp>().ok());
    let expiry = ends.map(|ends| UNIX_EPOCH + Duration::from_secs(ends.as_second().max(0).unsigned_abs()));
    if expiry.is_some_and(|expiry| expiry <= SystemTime::now()) {
        return Err("holds keys that have expired; set new ones, or use the org's `aws_role`");
    }
    let session_token = keys.session_token.filter(|token| !token.is_empty());
    Ok(Credentials::new(keys.access_key_id, keys.secret_access_key, session_token, expiry, "secret"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_are_read_from_the_output_of_each_command() {
        let keys = json!({"AccessKeyId": "id", "SecretAccessKey": "key", "Expiration": "2999-01-01T00:00:00+00:00"});
        for output in [json!({"Credentials": keys}), json!({"AccessKey": keys}), keys] {
            assert_eq!(parse_keys(&output.to_string()).unwrap().secret_access_key(), "key");
        }
    }

    #[test]
    fn keys_that_have_expired_are_refused() {
        let keys = json!({"AccessKeyId": "id", "SecretAccessKey": "key", "Expiration": "2001-01-01T00:00:00Z"});
        assert!(parse_keys(&keys.to_string()).unwrap_err().contains("expired"));
    }
}
