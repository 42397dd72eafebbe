//! JSON Schema, whose payloads are JSON already. Only one that is to be written is validated.

use std::{collections::HashMap, sync::Arc};

use jsonschema::{Draft, Retrieve, Uri, Validator};
use serde_json::Value;

use super::{
    input::{Json, Misfit},
    json::{Cause, shortened},
};

/// What a relative `$ref` is resolved against, unless the schema has an `$id`.
const BASE: &str = "registry:///";

pub struct JsonSchema {
    pub title: Option<Arc<str>>,
    /// Set if the schema is for encoding.
    validator: Option<Validator>,
}

/// Has only what the registry sent, by the names of the references.
struct References(HashMap<String, String>);

impl Retrieve for References {
    fn retrieve(
        &self,
        uri: &Uri<String>,
    ) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        let is_meant = |name: &str| {
            let name = name.trim_start_matches(['.', '/']);
            (uri.as_str().strip_suffix(name))
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
        };
        let found = self.0.iter().filter(|(name, _)| is_meant(name));
        let (_, text) = found
            .max_by_key(|(name, _)| name.len())
            .ok_or("it is not among the schema's references")?;
        Ok(serde_json::from_str(text)?)
    }
}

impl JsonSchema {
    pub fn for_decoding(text: &str) -> Self {
        let schema: Value = serde_json::from_str(text).unwrap_or_default();
        let title = schema["title"].as_str().map(shortened).map(Into::into);
        Self {
            title,
            validator: None,
        }
    }

    pub fn for_encoding(text: &str, references: Vec<(String, String)>) -> Result<Self, Cause> {
        let schema: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut options = jsonschema::options()
            .with_base_uri(BASE)
            .with_retriever(References(references.into_iter().collect()));
        if schema.get("$schema").is_none() {
            // Confluent's default.
            options = options.with_draft(Draft::Draft7);
        }
        let validator = options.build(&schema).map_err(|error| error.to_string())?;
        Ok(Self {
            validator: Some(validator),
            ..Self::for_decoding(text)
        })
    }

    pub fn encode(&self, json: Json, output: &mut Vec<u8>) -> Result<(), Misfit> {
        let validator = self
            .validator
            .as_ref()
            .ok_or("the schema is not for encoding")?;
        json.check_tree()?;
        let value: Value = serde_json::from_str(json.raw()).map_err(|error| error.to_string())?;
        validator.validate(&value).map_err(|error| Misfit {
            path: error.instance_path().as_str().escape_debug().to_string(),
            cause: error.masked_with("it").to_string(),
        })?;
        output.extend(json.raw().as_bytes());
        Ok(())
    }
}
