//! `/v1/orgs`.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_gateway::Patterns;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{App, MAX_JSON, Readiness, admit, in_path, json_body, operator, resource, whole_list};
use crate::config::is_label;
use crate::db::KeyRecord;
use crate::error::{Code, Result};

const MAX_ARN: usize = 2048;

pub fn routes(routes: &mut web::ServiceConfig) {
    routes.service(resource("/orgs").get(list).post(found)).service(resource("/orgs/{name}").get(show).patch(amend));
}

fn describe(app: &App, name: &str) -> Value {
    let settings = app.functions.services.egress.orgs.settings(name);
    json!({"name": name, "egress": {"allow": settings.egress.allow, "deny": settings.egress.deny}, "aws_role": settings.aws_role})
}

/// An org sees itself, and the operator all.
async fn meant<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a App, String)> {
    let ((app, caller), name) = (admit(readiness, request).await?, in_path(request, "name").to_owned());
    match name == caller.org || caller.is_operator && app.functions.services.db.orgs().await?.contains(&name) {
        true => Ok((app, name)),
        false => Err(Code::NotFound.because(format!("there is no org {name:?}"))),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let app = operator(&readiness, &request).await?;
    Ok(whole_list(app.functions.services.db.orgs().await?.iter().map(|name| describe(app, name))))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    meant(&readiness, &request).await.map(|(app, name)| HttpResponse::Ok().json(describe(app, &name)))
}

async fn found(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        name: String,
    }
    let app = operator(&readiness, &request).await?;
    let Options { name } = json_body(&request, payload, MAX_JSON).await?;
    if !is_label(&name) {
        return Err(Code::Invalid.because(
            "an org's name is up to 63 lower-case letters, digits and hyphens, with no hyphen at either end",
        ));
    }
    let key = app.keys.create(&KeyRecord::new(&name, "first"), true).await?;
    Ok(HttpResponse::Created().json(json!({"name": name, "api_key": key})))
}

/// Tells a null from a field that is left out.
fn given<'a, D: Deserializer<'a>>(field: D) -> std::result::Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

async fn amend(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Lists {
        allow: Option<Patterns>,
        deny: Option<Patterns>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        egress: Lists,
        #[serde(deserialize_with = "given")]
        aws_role: Option<Option<String>>,
        quotas: Option<IgnoredAny>,
    }
    operator(&readiness, &request).await?;
    let (app, name) = meant(&readiness, &request).await?;
    let Options { egress: Lists { allow, deny }, aws_role, quotas } = json_body(&request, payload, MAX_JSON).await?;
    if quotas.is_some() {
        return Err(Code::Invalid.because("`quotas` are not built yet; leave them out"));
    }
    let is_role = |arn: &String| {
        arn.starts_with("arn:")
            && arn.contains(":role/")
            && arn.len() <= MAX_ARN
            && arn.bytes().all(|byte| byte.is_ascii_graphic())
    };
    if !aws_role.iter().flatten().all(is_role) {
        return Err(
            Code::Invalid.because("`aws_role` is an ARN such as \"arn:aws:iam::123456789012:role/NAME\", or null")
        );
    }
    let (egress, org) = (app.functions.services.egress.clone(), name.clone());
    let change = async move {
        let changed = egress.orgs.change(&org, |settings| {
            allow.into_iter().for_each(|allow| settings.egress.allow = allow);
            deny.into_iter().for_each(|deny| settings.egress.deny = deny);
            aws_role.into_iter().for_each(|role| settings.aws_role = role);
        });
        changed.await.map(|()| egress.reconsider())
    };
    app.functions.services.see_through(change).await?;
    Ok(HttpResponse::Ok().json(describe(app, &name)))
}
