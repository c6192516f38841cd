//! Tests the link as a whole, with both ends in one process.

mod hostile_guest;
mod streams;
mod wire_format;
