//! Serves `/v1/functions`: deploying, showing, rolling back and removing functions.

mod describe;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::builds::BuildOptions;
use hearth_engine::error::{Code, Result};
use hearth_model::FunctionKey;
use hearth_model::clock::rfc3339;
use hearth_model::config::{RoutingConfig, check_name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::describe::PoolStatus;
use self::describe::{FunctionInfo, describe, describe_deployed, describe_with_backlog};
use super::builds;
use super::extract::{Caller, FunctionInPath, ReadyEngine};
use super::input::{JsonBody, query};
use super::operation::Operation;
use super::output::{NDJSON, no_content};
use super::paging::{List, whole_list};
use crate::audit::Audit;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /functions", list, "Lists the functions.").returns::<List<FunctionInfo>>(),
        Operation::new("GET /functions/{name}", show, "Returns a function, with its pool and its backlog.")
            .returns::<FunctionInfo>(),
        Operation::new("PUT /functions/{name}", deploy, "Deploys a tar or tar.gz, and answers once the code serves.")
            .audited("function.deploy")
            .query::<DeployQuery>()
            .takes_bytes()
            .returns::<FunctionInfo>()
            .returns_bytes(NDJSON),
        Operation::new("DELETE /functions/{name}", remove, "Removes a function.")
            .audited("function.delete")
            .query::<RemoveQuery>(),
        Operation::new("GET /functions/{name}/versions", list_versions, "Lists a function's versions, newest first.")
            .returns::<List<VersionInfo>>(),
        Operation::new("POST /functions/{name}/rollback", rollback, "Makes an earlier version serve again.")
            .audited("function.rollback")
            .takes::<Rollback>()
            .returns::<FunctionInfo>(),
    ]
}

async fn list(engine: ReadyEngine, caller: Caller) -> Result<HttpResponse> {
    let functions = engine.functions.list(&caller.org);
    Ok(whole_list(functions.iter().map(|function| describe(function))))
}

async fn show(engine: ReadyEngine, FunctionInPath(key): FunctionInPath) -> Result<HttpResponse> {
    let function = engine.functions.get(&key)?;
    Ok(HttpResponse::Ok().json(describe_with_backlog(&engine, &function).await?))
}

/// The query of a request that deploys a function.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct DeployQuery {
    /// The release to build on, as `/v1/sources` returned it. A Dockerfile takes one for each image, with commas between.
    source: Option<String>,
    /// Whether to build anew even if an earlier build could be reused.
    no_cache: bool,
    /// Whether to move the function's sessions to the new version, each when it is idle.
    upgrade_sessions: bool,
}

async fn deploy(
    engine: ReadyEngine,
    FunctionInPath(key): FunctionInPath,
    routing: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    check_name(&key.name).map_err(|cause| Code::Invalid.because(cause))?;
    engine.check_storage(&key.org).await?;
    let DeployQuery { source, no_cache, upgrade_sessions } = query(&request)?;
    let options = BuildOptions { source, no_cache, upgrade_sessions, ..BuildOptions::default() };
    let upload = builds::receive_upload(&engine, &key.org, &request, payload, routing.max_body).await?;

    let engine_for_build = engine.clone();
    let audit = Audit::of(&request);
    builds::run_and_respond(&engine, &request, options, async move |options| {
        let before = current_settings(&engine_for_build, &key);
        let deployed = engine_for_build.deploy(key, upload, options).await?;
        let after = json!(describe_deployed(&engine_for_build, deployed).await);
        audit.add_created(&format!("version {}", after["version"]));
        audit.set_fields(changed_names(&before, &after["settings"]));
        Ok(after)
    })
    .await
}

/// Returns the settings as the API describes them, or null if there is no such function.
fn current_settings(engine: &Engine, key: &FunctionKey) -> Value {
    engine.functions.get(key).map(|function| json!(describe(&function))["settings"].take()).unwrap_or_default()
}

/// Returns the names of the settings that differ. A function's first version changes none.
fn changed_names(before: &Value, after: &Value) -> Vec<String> {
    let earlier = before.as_object().into_iter().flatten();
    earlier.filter(|&(name, value)| after[name] != *value).map(|(name, _)| name.clone()).collect()
}

/// The query of a request that removes a function.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct RemoveQuery {
    /// Whether to remove the function even if that deletes its sessions, its named snapshots, or its unfinished
    /// and failed invocations.
    force: bool,
}

async fn remove(
    engine: ReadyEngine,
    FunctionInPath(key): FunctionInPath,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let RemoveQuery { force } = query(&request)?;
    engine.remove_function(key, force).await?;
    Ok(no_content())
}

/// One deployed version of a function.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Version")]
struct VersionInfo {
    version: i64,
    deployed_at: String,
    /// Whether this version is the one that serves.
    current: bool,
}

async fn list_versions(engine: ReadyEngine, FunctionInPath(key): FunctionInPath) -> Result<HttpResponse> {
    let current_number = engine.functions.get(&key)?.current_version().record.number;
    let records = engine.functions.versions(&key).await?;
    Ok(whole_list(records.iter().map(|record| VersionInfo {
        version: record.number,
        deployed_at: rfc3339(record.created_at),
        current: record.number == current_number,
    })))
}

/// The version to go back to.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    /// The version's number. The default is the version before the current one.
    version: Option<i64>,
}

async fn rollback(
    engine: ReadyEngine,
    FunctionInPath(key): FunctionInPath,
    audit: Audit,
    body: JsonBody<Rollback>,
) -> Result<HttpResponse> {
    let Rollback { version } = body.read().await?;
    let before = current_settings(&engine, &key);
    let deployed = engine.rollback(key.clone(), version).await?;
    audit.set_fields(changed_names(&before, &current_settings(&engine, &key)));
    Ok(HttpResponse::Ok().json(describe_deployed(&engine, deployed).await))
}
