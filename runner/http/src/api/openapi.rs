//! `/v1/openapi.json`, from the table of operations and the types that they read and write.

use actix_web::HttpResponse;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::operation::{Content, Operation};
use crate::problem::Problem;

const ANY_METHOD: [&str; 5] = ["get", "post", "put", "patch", "delete"];

pub fn operations() -> Vec<Operation> {
    let serve = async || Ok(HttpResponse::Ok().json(document()));
    vec![Operation::new("GET /openapi.json", serve, "This description. It needs no key.").gives::<Map<String, Value>>()]
}

/// The path without actix's patterns, and its parameters.
fn template(pattern: &str) -> (String, Vec<Value>) {
    let pattern = pattern.replace("{path:(/.*)?}", "/{path}");
    let mut parameters = Vec::new();
    let segments = pattern.split('/').map(|segment| {
        let Some(inner) = segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
            return segment.into();
        };
        let (name, regex) = inner.split_once(':').unwrap_or((inner, ".+"));
        let schema = match name {
            "pid" | "port" => json!({"type": "integer", "minimum": 1}),
            _ => json!({"type": "string", "pattern": format!("^{regex}$")}),
        };
        parameters.push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        format!("{{{name}}}")
    });
    (format!("/v1{}", segments.collect::<Vec<String>>().join("/")), parameters)
}

fn media(contents: &[Content], generator: &mut SchemaGenerator) -> Map<String, Value> {
    let entry = |content: &Content| match *content {
        Content::Nothing => None,
        Content::Json(shape) => Some(("application/json".into(), json!({"schema": shape(generator)}))),
        Content::Bytes("application/x-ndjson") => Some(("application/x-ndjson".into(), json!({}))),
        Content::Bytes(kind) => Some((kind.into(), json!({"schema": {"type": "string", "format": "binary"}}))),
    };
    contents.iter().filter_map(entry).collect()
}

fn query_parameters(shape: Value) -> Vec<Value> {
    let parameter = |(name, schema): (&String, &Value)| {
        let mut schema = schema.clone();
        // A parameter is left out, and never null.
        for key in ["type", "enum", "anyOf"] {
            let is_null = |kind: &Value| *kind == "null" || kind.is_null() || kind["type"] == "null";
            schema
                .get_mut(key)
                .and_then(Value::as_array_mut)
                .into_iter()
                .for_each(|all| all.retain(|kind| !is_null(kind)));
        }
        schema.as_object_mut().map(|keywords| keywords.remove("default"));
        json!({"name": name, "in": "query", "schema": schema})
    };
    shape["properties"].as_object().into_iter().flatten().map(parameter).collect()
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let mut paths = json!({});
    let problem = json!({"application/problem+json": {"schema": generator.subschema_for::<Problem>()}});
    for operation in super::operations() {
        let (path, mut parameters) = template(operation.path);
        parameters.extend(operation.query.into_iter().flat_map(|shape| query_parameters(shape(&mut generator).into())));
        let mut described = json!({
            "summary": operation.summary,
            "tags": [path.split('/').nth(2)],
            "parameters": parameters,
            "responses": {
                operation.status.to_string(): {"description": "Done", "content": media(&operation.answers, &mut generator)},
                "default": {"description": "An error of Hearth's", "content": problem},
            },
        });
        if let body = media(&[operation.body], &mut generator)
            && !body.is_empty()
        {
            described["requestBody"] = json!({"content": body});
        }
        let methods =
            operation.method.map_or(ANY_METHOD.map(String::from).into(), |one| vec![one.as_str().to_lowercase()]);
        for method in methods {
            let words = path.split(['/', '{', '}', '.']).skip(2).filter(|word| !word.is_empty());
            described["operationId"] = [&*method].into_iter().chain(words).collect::<Vec<_>>().join("_").into();
            paths[&path][method] = described.clone();
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Hearth", "version": env!("CARGO_PKG_VERSION"), "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"}},
        "paths": paths,
        "security": [{"bearer": []}, {"header": []}],
        "components": {
            "schemas": generator.take_definitions(true),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
            },
        },
    })
}
