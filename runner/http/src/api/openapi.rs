//! Serves `/v1/openapi.json`, which is built from the table of operations and from the types that they read and write.
//!
//! The names and doc comments of all types that derive `JsonSchema` appear in this document, so API users read them.

use actix_web::HttpResponse;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::operation::{Content, Operation};
use super::output::NDJSON;
use crate::problem::Problem;

/// The methods that are listed for a route that takes every method.
const ALL_METHODS: [&str; 5] = ["get", "post", "put", "patch", "delete"];

/// Returns the route of the document. `table` returns all the operations that the document describes.
pub fn operations(table: fn() -> Vec<Operation>) -> Vec<Operation> {
    let show = move || async move { Ok(HttpResponse::Ok().json(document(table()))) };
    vec![
        Operation::new("GET /openapi.json", show, "Returns this description of the API. It needs no key.")
            .returns::<Map<String, Value>>(),
    ]
}

fn document(operations: Vec<Operation>) -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut generator = settings.into_generator();

    let mut paths = json!({});
    for operation in operations {
        let path = PathTemplate::of(operation.path);
        let mut described = describe_operation(&operation, &path, &mut generator);
        for method in methods_of(&operation) {
            described["operationId"] = operation_id(&method, &path.text).into();
            paths[&path.text][method] = described.clone();
        }
    }

    let applies_transforms = true;
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Hearth",
            "version": env!("CARGO_PKG_VERSION"),
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "paths": paths,
        "security": [{"bearer": []}, {"header": []}],
        "components": {
            "schemas": generator.take_definitions(applies_transforms),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
            },
        },
    })
}

fn describe_operation(operation: &Operation, path: &PathTemplate, generator: &mut SchemaGenerator) -> Value {
    let problem = json!({"application/problem+json": {"schema": generator.subschema_for::<Problem>()}});
    let mut parameters = path.parameters.clone();
    if let Some(query_schema) = operation.query {
        parameters.extend(query_parameters(&query_schema(generator).into()));
    }
    let success = describe_contents(&operation.responses, generator);
    let resource = path.text.split('/').nth(2);

    let mut described = json!({
        "summary": operation.summary,
        "tags": [resource],
        "parameters": parameters,
        "responses": {
            operation.status.as_str(): {"description": "The request succeeded.", "content": success},
            "default": {"description": "Hearth refused the request, or could not carry it out.", "content": problem},
        },
    });
    if let Some(body) = operation.request_body {
        described["requestBody"] = json!({"content": describe_contents(&[body], generator)});
    }
    described
}

fn methods_of(operation: &Operation) -> Vec<String> {
    match &operation.method {
        Some(method) => vec![method.as_str().to_lowercase()],
        None => ALL_METHODS.map(String::from).into(),
    }
}

/// Returns a name such as `get_sandboxes_id`, from which client generators name their methods.
fn operation_id(method: &str, path: &str) -> String {
    let path = path.strip_prefix("/v1").unwrap_or(path);
    let mut words = vec![method];
    words.extend(path.split(['/', '{', '}', '.']).filter(|word| !word.is_empty()));
    words.join("_")
}

/// A path as OpenAPI writes it, without the regular expressions of actix's patterns.
struct PathTemplate {
    text: String,
    parameters: Vec<Value>,
}

impl PathTemplate {
    fn of(pattern: &str) -> Self {
        // OpenAPI cannot say that the rest of a path is optional.
        let pattern = pattern.replace("{path:(/.*)?}", "/{path}");

        let mut segments = Vec::new();
        let mut parameters = Vec::new();
        for segment in pattern.split('/') {
            match segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
                Some(parameter) => {
                    let (name, regex) = parameter.split_once(':').unwrap_or((parameter, ".+"));
                    segments.push(format!("{{{name}}}"));
                    parameters.push(path_parameter(name, regex));
                }
                None => segments.push(segment.into()),
            }
        }
        Self { text: format!("/v1{}", segments.join("/")), parameters }
    }
}

fn path_parameter(name: &str, regex: &str) -> Value {
    let schema = match name {
        "pid" | "port" => json!({"type": "integer", "minimum": 1}),
        _ => json!({"type": "string", "pattern": format!("^{regex}$")}),
    };
    json!({"name": name, "in": "path", "required": true, "schema": schema})
}

/// Returns one parameter for each field in the schema of a query's type.
fn query_parameters(query_schema: &Value) -> Vec<Value> {
    let Some(fields) = query_schema["properties"].as_object() else { return Vec::new() };
    let describe = |(name, schema)| json!({"name": name, "in": "query", "schema": without_null_and_default(schema)});
    fields.iter().map(describe).collect()
}

/// Adapts the schema of an optional field to a query, where a parameter can be left out but can never be null.
fn without_null_and_default(schema: &Value) -> Value {
    let is_null = |choice: &Value| *choice == "null" || choice.is_null() || choice["type"] == "null";
    let mut schema = schema.clone();
    if let Some(keywords) = schema.as_object_mut() {
        for keyword in ["type", "enum", "anyOf"] {
            if let Some(Value::Array(choices)) = keywords.get_mut(keyword) {
                choices.retain(|choice| !is_null(choice));
            }
        }
        keywords.remove("default");
    }
    schema
}

/// Returns OpenAPI's `content` object, which maps each media type to its schema.
fn describe_contents(contents: &[Content], generator: &mut SchemaGenerator) -> Value {
    let mut described = json!({});
    for content in contents {
        match *content {
            Content::Json(schema) => described["application/json"] = json!({"schema": schema(generator)}),
            Content::Bytes { media_type: NDJSON } => described[NDJSON] = json!({}),
            Content::Bytes { media_type } => {
                described[media_type] = json!({"schema": {"type": "string", "format": "binary"}});
            }
        }
    }
    described
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_template_has_no_regular_expressions() {
        assert_eq!(PathTemplate::of("/a/{key:[0-9]{2}}/files{path:(/.*)?}").text, "/v1/a/{key}/files/{path}");
    }

    #[test]
    fn a_query_parameter_is_never_null() {
        let schema = json!({"type": ["string", "null"], "default": null});
        assert_eq!(without_null_and_default(&schema), json!({"type": ["string"]}));
    }
}
