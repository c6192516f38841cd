//! What is particular to a function with `protocol = "lambda"`.

use hearth_link::RUNTIME_API_PORT;

use super::Settings;

pub const NO_CONCURRENCY: &str =
    "a Lambda runtime takes one event at a time; remove `concurrency`, and raise `pool.max`";
pub const NO_RUNTIME: &str =
    "`protocol = \"lambda\"` needs the runtime's `command`; for Python or Node, set `handler` instead";
pub const NO_WARMUP: &str = "a Lambda runtime's snapshot is taken before its first event; in place of `warmup`, do that work \
                             as the handler's file is loaded, or in a before-snapshot hook";

pub fn check_handler(name: &str) -> Option<String> {
    let is_part = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-$".contains(c));
    let is_fit = name.rsplit('/').next().is_some_and(|last| last.contains('.')) && name.split(['.', '/']).all(is_part);
    (!is_fit || name.starts_with('-'))
        .then(|| "`handler` is a file and a function in it, such as \"app.handler\"".into())
}

/// Those that Lambda sets, and runtimes read.
pub fn variables(function: &str, settings: &Settings) -> impl Iterator<Item = (String, String)> + use<> {
    let all = [
        ("AWS_LAMBDA_RUNTIME_API", format!("127.0.0.1:{RUNTIME_API_PORT}")),
        ("AWS_LAMBDA_INITIALIZATION_TYPE", "snap-start".into()),
        ("AWS_LAMBDA_FUNCTION_NAME", function.into()),
        ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST".into()),
        ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", (settings.limits.memory_bytes >> 20).to_string()),
        ("AWS_LAMBDA_LOG_GROUP_NAME", format!("/aws/lambda/{function}")),
        ("AWS_LAMBDA_LOG_STREAM_NAME", function.into()),
        ("AWS_REGION", "us-east-1".into()),
        ("LAMBDA_TASK_ROOT", settings.workdir.clone().unwrap_or("/app".into())),
    ];
    let region = settings.env.get("AWS_REGION").cloned().unwrap_or("us-east-1".into());
    let all = all.into_iter().chain([("AWS_DEFAULT_REGION", region)]);
    all.map(|(name, value)| (name.into(), value))
}
