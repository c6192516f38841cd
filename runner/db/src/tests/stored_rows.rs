//! Rows in encrypted format 1, of the kinds that no data dir in `tests/fixtures` has. Users' databases hold such rows, so
//! these values never change.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_model::DEFAULT_ORG;
use sqlx::query;

use super::sandboxes::add_session;
use crate::testing::with_function;
use crate::{AuditFilter, AuditOutcome, Db};

/// The default org's data key, wrapped by `wrapping_key(1)`.
const DATA_KEY: &str = "SFJUSEVOQzEAAAAAAAAAIF67rhpxbUYPbgyQV0sAeTcmCPBJxIGq3gAsap8Q2tUhCU4YFhriZxvpGbp3ls8aw8tT1p3/MLrBYs2PIXxNlx8AM2pOsIkj3y4=";
const DELTA: &str = "SFJUSEVOQzEAAAAAAAAAB6PdITUc3ZMnA2OCffjPOAmHQvTjUKZM0gdkZWZhdWx0QkelWaj0U1Jjsz9bfqkCb9GIRDIFbDg=";
const GRANT_ORIGIN: &str = "fe859592cf2a889c21718d5b3ef1e27de8c4dd6f201975acdebc0d00184de1b4";
const GRANT_TOKENS: &str =
    "SFJUSEVOQzEAAAAAAAAABop9jOU6wnao3yUl7bWhrFfXuTtu5TXIAwdkZWZhdWx0Ndhqazvfu+/LiiL7+A8rWkrfWfZVbg==";
const AUDIT_ENTRY: &str = r#"{"id": "aud-1", "time": "2027-01-04T09:15:02.113Z", "org": "default", "action": "secret.set",
    "target": "a", "session": null, "key": null, "key_name": null, "operator": true, "fields": [],
    "created": [], "outcome": "done"}"#;

fn bytes(base64: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(base64).unwrap()
}

async fn add_data_key(db: &Db) {
    let insert = query("INSERT INTO data_keys VALUES ('default', 'key-1', $1)");
    insert.bind(bytes(DATA_KEY)).execute(&db.writer).await.unwrap();
}

#[tokio::test]
async fn a_delta_is_read() {
    with_function(async |db| {
        add_data_key(db).await;
        add_session(db).await;
        query("INSERT INTO deltas VALUES ('sb-1', 1, $1)").bind(bytes(DELTA)).execute(&db.writer).await.unwrap();
        assert_eq!(db.deltas("sb-1", 1..=1).await.unwrap(), [b"changes"]);
    })
    .await;
}

#[tokio::test]
async fn a_grant_is_found_by_its_first_refresh_token() {
    with_function(async |db| {
        add_data_key(db).await;
        let insert = query("INSERT INTO grants (org, secret, origin, tokens) VALUES ('default', 'drive', $1, $2)");
        insert.bind(GRANT_ORIGIN).bind(bytes(GRANT_TOKENS)).execute(&db.writer).await.unwrap();
        let id = db.grant_id(DEFAULT_ORG, "drive", "first").await.unwrap();
        assert_eq!(db.grant(&id).await.unwrap().tokens.unwrap(), b"tokens");
    })
    .await;
}

#[tokio::test]
async fn an_audit_entry_is_read() {
    with_function(async |db| {
        let insert = query(
            "INSERT INTO audit (id, org, kind, target, key_id, entry) VALUES ('aud-1', 'default', 'secret', 'a', '', $1)",
        );
        insert.bind(AUDIT_ENTRY).execute(&db.writer).await.unwrap();
        let entries = db.audit_entries(DEFAULT_ORG, &AuditFilter::default(), 1).await.unwrap();
        assert_eq!(entries[0].outcome, AuditOutcome::Done);
    })
    .await;
}
