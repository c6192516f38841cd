//! The JSON schemas of the value types, for the API's description. Those types parse themselves by hand, so their
//! schemas cannot be derived.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::name::TemplateRef;
use super::sandbox::Timer;
use super::values::{Count, Cpus, DurationSetting, Env, SignalNumber, Size};

/// Implements `JsonSchema` for each line of the form `[GENERIC PARAMETERS] TYPE => SCHEMA`.
macro_rules! schemas {
    ($([$($generics:tt)*] $type:ty => $schema:tt)*) => {$(
        impl<$($generics)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! {
    [const MIN: u64] Size<MIN> => {"type": "string", "pattern": "^[0-9.]+ ?[A-Za-z]+$", "examples": ["512MiB"]}
    [const MIN: usize, const MAX: usize] Count<MIN, MAX> => {"type": "integer", "minimum": MIN, "maximum": MAX}
    [] DurationSetting => {"type": "string", "pattern": "^([0-9]+ ?[a-z]+ ?)+$", "examples": ["60s"]}
    [] Timer => {"type": "string", "pattern": "^(never|([0-9]+ ?[a-z]+ ?)+)$", "examples": ["10m", "never"]}
    [] Cpus => {"type": "number", "minimum": 0.1, "maximum": 256}
    [] Env => {"type": "object", "additionalProperties": {"type": ["string", "integer", "boolean"]}}
    [] SignalNumber => {"type": ["string", "integer"], "examples": ["TERM", 15]}
    [] TemplateRef => {"type": "string", "pattern": "^[a-z0-9-]+(:[A-Za-z0-9._-]+)?$", "examples": ["base"]}
}
