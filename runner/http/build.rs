//! Has cargo compile the crate again when one of the dashboard's files changes.

fn main() {
    println!("cargo::rerun-if-changed=dashboard");
}
