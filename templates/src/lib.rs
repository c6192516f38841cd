//! Root filesystems and starters: builds the `base` template, disk images and a kernel, and unpacks archives without trusting them.
//!
//! Everything here blocks.

pub mod apt;
pub mod archive;
pub mod base;
mod disk_image;
pub mod kernel;
pub mod layer;
mod script;
pub mod starters;
mod tool;

/// Told each step as it begins.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);
