//! Root filesystems and starters: builds the `base` template, and unpacks archives without trusting them.
//!
//! Everything here blocks.

pub mod apt;
pub mod archive;
pub mod base;
mod script;
pub mod starters;
mod tool;

/// Told each step as it begins.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);
