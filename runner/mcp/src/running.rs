//! The tools that run commands and code in a sandbox.

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::api::{ToolResult, sandbox_path, text_result};
use crate::events::Event;
use crate::excerpt::{Excerpt, MAX_IMAGE_BYTES, too_large_image};
use crate::server::Tools;

const DEFAULT_TIMEOUT_SECONDS: u32 = 120;
const MAX_IMAGES: usize = 4;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Command {
    /// The sandbox's id.
    sandbox: String,
    /// A command line for bash, or for sh if the sandbox has no bash.
    command: String,
    /// The working folder. The default is the user's home.
    cwd: Option<String>,
    /// When to kill the command. The default is 120, but a command in the background has none.
    timeout_seconds: Option<u32>,
    /// Whether to return at once and leave the command running, as for a server. Redirect its output to a file to read it.
    #[serde(default)]
    background: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Code {
    /// The sandbox's id.
    sandbox: String,
    code: String,
    /// `python` (the default), `javascript`, `typescript` or `bash`.
    language: Option<String>,
    /// When to interrupt the code. The default is 120.
    timeout_seconds: Option<u32>,
}

fn as_duration(seconds: u32) -> String {
    format!("{seconds}s")
}

#[tool_router(router = running_tools, vis = "pub(crate)")]
impl Tools {
    /// Runs a shell command in a sandbox, and returns its output and its exit code. Each command gets a new shell, so `cd`
    /// and `export` do not carry over. The default template has `sudo` for root. Of a long output, you get the
    /// start and the end.
    #[tool]
    async fn run_command(&self, Parameters(command): Parameters<Command>) -> ToolResult {
        const IN_BEST_SHELL: &str = r#"command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1""#;
        let default_timeout = (!command.background).then_some(DEFAULT_TIMEOUT_SECONDS);
        let path = format!("{}/exec", sandbox_path(&command.sandbox));
        let body = json!({
            "command": ["/bin/sh", "-c", IN_BEST_SHELL, "sh", command.command],
            "cwd": command.cwd,
            "timeout": command.timeout_seconds.or(default_timeout).map(as_duration),
            "background": command.background,
        });
        if command.background {
            return Ok(text_result(format!("started with the pid {}", self.api.post(&path, &body).await?["pid"])));
        }

        let mut events = self.api.post_for_events(&path, &body).await?;
        let mut output = Output::new(events.warning());
        while let Some(event) = events.next().await? {
            output.text.push(event.stdout.as_deref().or(event.stderr.as_deref()).unwrap_or_default());
            if let Some(exit_code) = event.exit_code {
                output.has_failed = exit_code != 0;
                output.text.push(&describe_exit(exit_code, &event));
            }
        }
        Ok(output.into_result())
    }

    /// Runs code in a sandbox's Jupyter kernel, and returns what it prints, the value of its last expression, and its
    /// charts as images. Variables and imports stay for later calls. Python has pandas, NumPy, SciPy, scikit-learn and
    /// matplotlib, and `!pip install NAME` adds more. This needs a sandbox of the default template.
    #[tool]
    async fn run_code(&self, Parameters(code): Parameters<Code>) -> ToolResult {
        let timeout = as_duration(code.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
        let body = json!({"code": code.code, "language": code.language, "timeout": timeout});
        let mut events = self.api.post_for_events(&format!("{}/run", sandbox_path(&code.sandbox)), &body).await?;
        let mut output = Output::new(events.warning());
        while let Some(event) = events.next().await? {
            match event.kind.as_str() {
                "stdout" | "stderr" => output.text.push(&event.text.unwrap_or_default()),
                "result" => output.add_result(event),
                "error" => {
                    output.has_failed = true;
                    let summary = format!("{}: {}", event.name, event.value);
                    output.text.push(if event.traceback.is_empty() { &summary } else { &event.traceback });
                }
                _ => {}
            }
        }
        Ok(output.into_result())
    }
}

fn describe_exit(exit_code: i64, outcome: &Event) -> String {
    let cause = match (outcome.timed_out, outcome.out_of_memory) {
        (true, _) => ", killed at its timeout",
        (_, true) => ", killed for lack of memory",
        _ => "",
    };
    format!("\n[exit code {exit_code}{cause}]")
}

/// What a command or code has produced.
#[derive(Default)]
struct Output {
    text: Excerpt,
    images: Vec<ContentBlock>,
    has_failed: bool,
}

impl Output {
    fn new(warning: Option<&str>) -> Self {
        let mut output = Self::default();
        if let Some(warning) = warning {
            output.text.push(&format!("[{warning}]\n"));
        }
        output
    }

    fn add_result(&mut self, result: Event) {
        let image = result.png.map(|base64| ("png", base64)).or(result.jpeg.map(|base64| ("jpeg", base64)));
        let text = match image {
            Some((_, base64)) if base64.len() / 4 * 3 > MAX_IMAGE_BYTES => too_large_image(),
            Some(_) if self.images.len() == MAX_IMAGES => format!("[a picture beyond the first {MAX_IMAGES}]"),
            Some((form, base64)) => {
                return self.images.push(ContentBlock::image(base64.trim(), format!("image/{form}")));
            }
            None => result.markdown.or(result.text).or(result.latex).unwrap_or_default(),
        };
        self.text.push(&format!("{text}\n"));
    }

    fn into_result(self) -> CallToolResult {
        let text = self.text.into_text();
        let mut content = vec![ContentBlock::text(if text.is_empty() { "[no output]".into() } else { text })];
        content.extend(self.images);
        if self.has_failed { CallToolResult::error(content) } else { CallToolResult::success(content) }
    }
}
