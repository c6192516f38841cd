//! API keys.

use hearth_model::DEFAULT_ORG;

use crate::testing::on_both;

#[tokio::test]
async fn a_new_operator_key_replaces_the_old() {
    on_both(async |db, _| {
        for digest in ["old", "new", "new"] {
            db.set_operator_key(digest).await.unwrap();
        }
        assert_eq!(db.key("old").await.unwrap(), None);
        assert_eq!(db.keys(DEFAULT_ORG).await.unwrap(), [db.key("new").await.unwrap().unwrap()]);
    })
    .await;
}
