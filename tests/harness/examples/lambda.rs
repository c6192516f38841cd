//! A handler on AWS's runtime for Rust, for the tests to deploy.

use lambda_runtime::{Error, LambdaEvent, service_fn};
use serde_json::{Value, json};

async fn handle(event: LambdaEvent<Value>) -> Result<Value, Error> {
    match event.payload["rawPath"].as_str() {
        Some("/fail") => Err("as asked".into()),
        path => {
            Ok(json!({"statusCode": 201, "body": json!([path, event.context.env_config.function_name]).to_string()}))
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    lambda_runtime::run(service_fn(handle)).await
}
