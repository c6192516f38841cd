//! The routes of `http://hearth.internal`, at which a function's sandboxes call functions.
//!
//! The gateway brings each request here, and says which sandbox it is from. A call then takes the same path as any call
//! to the front door, with the sandbox's identity in place of a key's. Nothing else of the server is served here,
//! except the invocations that the function has queued.

use actix_web::{HttpRequest, HttpResponse, Scope, guard, web};
use hearth_db::InvocationRecord;
use hearth_engine::Engine;
use hearth_engine::calls::SandboxCaller;
use hearth_engine::error::{Code, Result};
use hearth_engine::orgs::Traffic;

use crate::app_data::{EngineCell, when_ready};
use crate::client_info::ClientInfo;
use crate::problem::WithProblems;
use crate::{auth, invoke};

/// Returns a scope that answers every request.
pub fn routes() -> Scope {
    let is_call = guard::fn_guard(|request| request.head().uri.path().starts_with("/fn/"));
    let invocation = web::resource("/v1/invocations/{id}")
        .route(web::get().to(WithProblems(show_invocation)))
        .route(web::delete().to(WithProblems(remove_invocation)))
        .default_service(web::to(WithProblems(unknown_route)));
    web::scope("")
        .service(web::scope("").guard(is_call).default_service(web::to(invoke::handle)))
        .service(invocation)
        .default_service(web::to(WithProblems(unknown_route)))
}

async fn show_invocation(engine_cell: EngineCell, request: HttpRequest) -> Result<HttpResponse> {
    let engine = when_ready(&engine_cell).await?;
    let record = find_own_invocation(engine, &request).await?;
    Ok(HttpResponse::Ok().json(engine.triggers.describe_in_full(&record).await?))
}

async fn remove_invocation(engine_cell: EngineCell, request: HttpRequest) -> Result<HttpResponse> {
    let engine = when_ready(&engine_cell).await?;
    let record = find_own_invocation(engine, &request).await?;
    engine.triggers.remove(&record.function.org, &record.id).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn unknown_route() -> Result<HttpResponse> {
    Err(Code::NotFound.because("hearth.internal serves only /fn/NAME, and GET and DELETE of /v1/invocations/ID; if a function has redirected here, call the path that it redirects to under /fn/NAME"))
}

/// Returns the invocation that the path names. Another's invocation gets the same error as one that does not exist.
async fn find_own_invocation(engine: &Engine, request: &HttpRequest) -> Result<InvocationRecord> {
    let caller = ClientInfo::of(request).sandbox.ok_or_else(auth::key_needed)?;
    auth::count_request(engine, request, &caller.org, Traffic::Invocations)?;
    let id = request.match_info().query("id");
    let found = if id.contains('\0') { None } else { engine.triggers.find(&caller.org, id).await? };
    found.filter(|record| is_own(&caller, record)).ok_or_else(|| {
        Code::NotFound
            .because(format!("there is no invocation {id:?} that this function has queued and this sandbox may see"))
    })
}

/// Returns whether the caller's function has queued the invocation, and no other end user's session has a part in it.
fn is_own(caller: &SandboxCaller, record: &InvocationRecord) -> bool {
    let Some(queued_by) = &record.caller else { return false };
    let may_see = |session: &str| session.is_empty() || caller.may_name_session(session);
    queued_by.function == caller.function && may_see(&queued_by.session) && may_see(&record.session)
}
