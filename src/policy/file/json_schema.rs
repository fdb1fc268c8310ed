//! Generates the JSON Schema of the limits file from its types, and checks the published copy.
//!
//! `UPDATE_SCHEMA=1 cargo test --lib --features config` writes the copy afresh.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::forms::{AnyForm, List, Text};
use super::matches::MatchTable;
use super::schema::File;
use super::values::{Cost, FromEnv, Range, Url, Word};
use crate::bulkhead::limiter::Size;
use crate::http::counted::Counted;
use crate::limit::decision::Plan;
use crate::policy::matching::clause::Clause;

macro_rules! describe {
    ($(impl$(<$param:ident $(: $bound:ident)?>)? for $type:ty = |$generator:pat_param| $schema:expr;)*) => {$(
        impl$(<$param $(: $bound)?>)? JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    )*};
}

fn text_or_number() -> Schema {
    json_schema!({ "type": ["string", "integer"], "minimum": 0 })
}

describe! {
    impl<T> for Text<T> = |_| json_schema!({ "type": "string" });
    impl<T: JsonSchema> for List<T> = |g| {
        json_schema!({ "anyOf": [g.subschema_for::<T>(), { "type": "array", "items": g.subschema_for::<T>() }] })
    };
    impl for AnyForm<Size> = |g| json_schema!({ "anyOf": [g.subschema_for::<u64>(), g.subschema_for::<Range>()] });
    impl for AnyForm<Url> = |g| json_schema!({ "anyOf": [{ "type": "string" }, g.subschema_for::<FromEnv>()] });
    impl for AnyForm<Clause> = |g| json_schema!({ "anyOf": [{ "const": "all" }, g.subschema_for::<MatchTable>()] });
    impl for AnyForm<u32> = |g| g.subschema_for::<u32>();
    impl for AnyForm<Cost> = |_| text_or_number();
    impl for AnyForm<Plan> = |_| text_or_number();
    impl for AnyForm<Counted> = |_| text_or_number();
    impl for AnyForm<Word> = |_| text_or_number();
}

/// Each kind of limit has the field that it needs first, and then the others that only it may have.
const KINDS: [(&str, &[&str]); 2] = [
    (
        "rate",
        &[
            "quota = '1/s'",
            "billing_day = 'host'",
            "count = 401",
            "lock = '1s'",
            "headers = true",
            "x_headers = true",
            "obey_retry_after = '1s'",
            "obey_remaining = '1s'",
            "prefetch = '1s'",
            "fast_clock = true",
        ],
    ),
    (
        "bulkhead",
        &[
            "limit = 1",
            "reserved = 1",
            "essential = 'all'",
            "optional = 'all'",
            "tenant = 'host'",
            "tenant_weights = { a = 1 }",
            "stall_timeout = '1s'",
        ],
    ),
];

/// One type serves both kinds of limit, so this gives each a definition of its own.
fn schema() -> serde_json::Value {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    let mut schema = generator.into_root_schema_for::<File>().to_value();
    let name = |line: &'static str| line.split(' ').next().unwrap();
    let both = schema["definitions"]
        .as_object_mut()
        .unwrap()
        .remove("Section")
        .unwrap();
    for [(kind, own), (_, foreign)] in [KINDS, [KINDS[1], KINDS[0]]] {
        let mut limit = both.clone();
        for line in foreign {
            let error = format!("[{kind}.a]\n{line}")
                .parse::<crate::LimitsConfig>()
                .unwrap_err();
            assert!(error.to_string().contains("this belongs to a"), "{error}");
            limit["properties"]
                .as_object_mut()
                .unwrap()
                .remove(name(line))
                .unwrap();
        }
        limit["required"] = [name(own[0])].into();
        schema["definitions"][kind] = limit;
        schema["properties"][kind]["additionalProperties"]["$ref"] =
            format!("#/definitions/{kind}").into();
    }
    schema
}

#[test]
fn the_published_schema_is_that_of_the_types() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/limits.schema.json");
    let schema = serde_json::to_string_pretty(&schema()).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(path, &schema).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == schema,
        "run this again with UPDATE_SCHEMA=1"
    );
}
