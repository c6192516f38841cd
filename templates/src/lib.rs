//! Root filesystems and starters: builds the `base` template, disk images and a kernel, reads OCI images, and unpacks archives without trusting them.
//!
//! All that is not async blocks.

pub mod apt;
pub mod archive;
pub mod base;
pub mod built_layer;
mod disk_image;
pub mod image;
pub mod kernel;
pub mod layer;
pub mod project;
mod script;
pub mod starters;
mod tool;

/// Told each step as it begins.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// The built-in templates, each after its parent.
pub const RECIPES: [(&str, &str); 3] = [
    ("base", include_str!("../base.toml")),
    ("node", include_str!("../node.toml")),
    ("code-runtime", include_str!("../code-runtime.toml")),
];
