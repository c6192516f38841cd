//! Makes the files that sandboxes run on, and works out how a function is built.
//!
//! - [`base`] and [`image`] produce a root filesystem as a tar, from a Debian mirror or from an OCI image.
//! - [`builtin`] holds the recipes of the built-in templates.
//! - [`built_layer`] produces a tar of the files that a build changed.
//! - [`archive`] unpacks a tar without trusting it, and [`layer`] turns a tar into a layer that a runtime can mount.
//! - [`dockerfile`] turns a Dockerfile into the steps of a build, and [`instructions`] does so for E2B's builder.
//! - [`kernel`] prepares the kernel of a microVM.
//! - [`project`] detects a function's command and build steps, and [`starters`] holds the example projects.
//!
//! Every function here that is not `async` may block.

pub mod apt;
pub mod archive;
pub mod base;
pub mod built_layer;
pub mod builtin;
mod disk_image;
pub mod dockerfile;
pub mod image;
pub mod instructions;
pub mod kernel;
pub mod layer;
pub mod project;
mod script;
pub mod starters;
mod tar_header;
mod tool;

/// A callback that receives a description of each slow step as the step begins.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);
