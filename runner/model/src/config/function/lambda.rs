//! The rules and the variables that apply only to a function with `protocol = "lambda"`.

use hearth_link::RUNTIME_API_PORT;

pub const NO_CONCURRENCY: &str =
    "a Lambda runtime takes one event at a time; remove `concurrency`, and raise `pool.max`";
pub const NO_RUNTIME: &str =
    "`protocol = \"lambda\"` needs the runtime's `command`; for Python or Node, set `handler` instead";
pub const NO_WARMUP: &str = "a Lambda runtime's snapshot is taken before its first event; in place of `warmup`, do that work \
                             as the handler's file is loaded, or in a before-snapshot hook";

const DEFAULT_REGION: &str = "us-east-1";

/// Checks that a handler's name has the form `[FOLDER/]FILE.FUNCTION`.
pub fn check_handler(name: &str) -> Result<(), String> {
    let is_word = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-$".contains(c));
    let names_a_function = name.rsplit('/').next().is_some_and(|last| last.contains('.'));
    // The name becomes an argument of the runtime, where a leading hyphen would make it an option.
    if !names_a_function || !name.split(['.', '/']).all(is_word) || name.starts_with('-') {
        return Err("`handler` is a file and a function in it, such as \"app.handler\"".into());
    }
    Ok(())
}

/// Returns the variables that AWS Lambda sets and its runtimes read. `own_region` is the function's own `AWS_REGION`.
pub fn variables(function: &str, memory_bytes: u64, workdir: &str, own_region: Option<&str>) -> Vec<(String, String)> {
    let variables = [
        ("AWS_LAMBDA_RUNTIME_API", format!("127.0.0.1:{RUNTIME_API_PORT}")),
        ("AWS_LAMBDA_INITIALIZATION_TYPE", "snap-start".into()),
        ("AWS_LAMBDA_FUNCTION_NAME", function.into()),
        ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST".into()),
        ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", (memory_bytes >> 20).to_string()),
        ("AWS_LAMBDA_LOG_GROUP_NAME", format!("/aws/lambda/{function}")),
        ("AWS_LAMBDA_LOG_STREAM_NAME", function.into()),
        ("AWS_REGION", DEFAULT_REGION.into()),
        ("LAMBDA_TASK_ROOT", workdir.into()),
        ("AWS_DEFAULT_REGION", own_region.unwrap_or(DEFAULT_REGION).into()),
    ];
    variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
