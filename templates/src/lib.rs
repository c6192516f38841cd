//! Makes the files that sandboxes run on, and works out how a function is built.
//!
//! - [`base`] and [`image`] produce a root filesystem as a tar, from a Debian mirror or from an OCI image.
//! - [`built_layer`] produces a tar of the files that a build changed.
//! - [`archive`] unpacks a tar without trusting it, and [`layer`] turns a tar into a layer that a runtime can mount.
//! - [`dockerfile`] turns a Dockerfile into the steps of a build.
//! - [`kernel`] prepares the kernel of a microVM.
//! - [`project`] detects a function's command and build steps, and [`starters`] holds the example projects.
//!
//! Every function here that is not `async` may block.

pub mod apt;
pub mod archive;
pub mod base;
pub mod built_layer;
mod disk_image;
pub mod dockerfile;
pub mod image;
pub mod kernel;
pub mod layer;
pub mod project;
mod script;
pub mod starters;
mod tar_header;
mod tool;

/// A callback that receives a description of each slow step as the step begins.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// The name and the recipe of each built-in template. A template comes after the one that it is built on.
pub const RECIPES: [(&str, &str); 3] = [
    ("base", include_str!("../base.toml")),
    ("node", include_str!("../node.toml")),
    ("code-runtime", include_str!("../code-runtime.toml")),
];
