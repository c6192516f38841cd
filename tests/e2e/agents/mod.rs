//! What agents need of a sandbox: `sudo`, start commands, the code interpreter and MCP.

mod builtin_templates;
mod interpreter_port;
mod mcp;
mod start_commands;
mod sudo;
