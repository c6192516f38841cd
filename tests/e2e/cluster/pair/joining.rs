//! A host whose settings do not fit the cluster is refused.

use std::fs;

use super::PAIR;

#[test]
fn a_copy_of_a_live_hosts_data_dir_cannot_join() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let mut newcomer = far.sibling();
    // The newcomer watches the other host's lease for a while, and this shortens that wait.
    newcomer.set_variable("HEARTH_CLUSTER__LEASE", "3s");
    let copy = newcomer.folder("copy", &[("node-id", &near.node())]);

    newcomer.cli(&["serve", "--data-dir", copy.to_str().unwrap()]).failure(1, "this data dir is a copy");
}

#[test]
fn a_host_with_another_master_key_cannot_join() {
    let [_, far] = &PAIR.get().cluster.hosts;
    let mut newcomer = far.sibling();
    fs::write(newcomer.root.path().join("other-key"), "77".repeat(32)).unwrap();
    newcomer.set_variable("HEARTH_MASTER_KEY_FILE", "other-key");

    newcomer.cli(&["serve", "--data-dir", "fresh"]).failure(1, "is not the master key of this database");
}

#[test]
fn a_host_with_another_store_cannot_join() {
    let [_, far] = &PAIR.get().cluster.hosts;
    let mut newcomer = far.sibling();
    newcomer.set_variable("HEARTH_STORE__URL", "s3://bucket/other");

    newcomer.cli(&["serve", "--data-dir", "fresh"]).failure(1, "keep their snapshots in s3://bucket/a prefix");
}
