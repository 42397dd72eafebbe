//! Gets a schema and its references from a registry. Its calls block.

use std::collections::HashSet;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::schema::{Source, shortened};
use crate::{
    kafka::RegistryConfig,
    model::{Problem, Reason, SchemaId, limits},
    web,
};

/// Every registry has it, and any caller that is authenticated may read it.
const PROBE_PATH: &str = "/schemas/types";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i32,
}

/// Fails with [`Reason::RegistryUnavailable`] if a later call may do better.
pub fn fetch(config: &RegistryConfig, id: SchemaId) -> Result<Source, Problem> {
    let path = match id {
        SchemaId::Number(id) => format!("/schemas/ids/{id}"),
        SchemaId::Guid(guid) => format!("/schemas/guids/{guid}"),
    };
    let root = registered(config, &path, &format!("schema {id}"))?;
    let mut source = Source {
        schema_type: root.schema_type.unwrap_or("AVRO".into()),
        text: root.schema,
        references: Vec::new(),
    };
    if source.schema_type != "JSON" {
        let mut seen = HashSet::new();
        add_references(config, id, root.references, &mut seen, &mut source)?;
    }
    Ok(source)
}

fn add_references(
    config: &RegistryConfig,
    id: SchemaId,
    references: Option<Vec<Reference>>,
    seen: &mut HashSet<String>,
    source: &mut Source,
) -> Result<(), Problem> {
    let check = |source: &Source, count| {
        let is_small = source.bytes() <= limits::SCHEMA_BYTES && count <= limits::SCHEMA_REFERENCES;
        (is_small.then_some(())).ok_or_else(|| too_large(&format!("schema {id}")))
    };
    for Reference {
        name,
        subject,
        version,
    } in references.into_iter().flatten()
    {
        if !seen.insert(name.clone()) {
            continue;
        }
        check(source, seen.len())?;
        // Encoded whole, so that no subject leads to another path.
        let encoded = utf8_percent_encode(&subject, NON_ALPHANUMERIC);
        let path = format!("/subjects/{encoded}/versions/{version}?deleted=true");
        let what = format!(
            "version {version} of {}, to which schema {id} refers",
            shortened(&subject)
        );
        let referred = registered(config, &path, &what)?;
        source.references.push((name, referred.schema));
        let place = source.references.len() - 1;
        add_references(config, id, referred.references, seen, source)?;
        source.references[place..].rotate_left(1);
    }
    check(source, seen.len())
}

fn too_large(what: &str) -> Problem {
    Reason::SchemaUnusable.because(format!(
        "{what} has over {} MiB, or over {} references",
        limits::SCHEMA_BYTES / limits::MIB,
        limits::SCHEMA_REFERENCES
    ))
}

fn registered(config: &RegistryConfig, path: &str, what: &str) -> Result<Registered, Problem> {
    let (status, body) = match get(config, path) {
        Err(problem) if problem.reason == Reason::SchemaUnusable => return Err(too_large(what)),
        answer => answer?,
    };
    let refusal = match status {
        200 => match serde_json::from_slice(&body) {
            Ok(registered) => return Ok(registered),
            Err(_) => {
                Reason::SchemaUnusable.because(format!("the registry sent no text for {what}"))
            }
        },
        404 => Reason::SchemaNotFound.because(format!("the registry does not have {what}")),
        400 | 403 | 405 | 422 => {
            Reason::SchemaUnusable.because(format!("the registry refuses {what} (HTTP {status})"))
        }
        _ => return Err(unavailable(config, status)),
    };
    // A proxy with no registry behind it, a wrong path and wrong credentials give these too.
    check_registry(config)?;
    Err(refusal)
}

/// Whether a registry answers there, and takes our credentials.
pub fn check_registry(config: &RegistryConfig) -> Result<(), Problem> {
    match get(config, PROBE_PATH)? {
        (200, body) if body.trim_ascii_start().starts_with(b"[") => Ok(()),
        (status, _) => Err(unavailable(config, status)),
    }
}

fn unavailable(config: &RegistryConfig, status: u16) -> Problem {
    let hint = match status {
        401 | 403 => "; check basic.auth.* or bearer.auth.* in the instance's Kafka settings",
        200..=400 | 404 => ", as no registry would; check its URL",
        _ => "",
    };
    Reason::RegistryUnavailable.because(format!(
        "the schema registry at {} answered HTTP {status}{hint}",
        config.urls.join(", ")
    ))
}

/// The status and the body, from the first URL that has no fault of its own.
fn get(config: &RegistryConfig, path: &str) -> Result<(u16, Vec<u8>), Problem> {
    let failure = |url: &str, cause| {
        Reason::RegistryUnavailable.because(format!("the schema registry at {url}: {cause}"))
    };
    let from = |url: &String| {
        let mut request = config.agent().get(format!("{url}{path}"));
        for (name, value) in config.headers().map_err(|cause| failure(url, cause))? {
            request = request.header(name, value);
        }
        let answer = request.call().and_then(|mut response| {
            // Escapes can make the text of a schema twice as long.
            let body = response.body_mut().with_config();
            let body = body.limit(2 * limits::SCHEMA_BYTES as u64).read_to_vec()?;
            Ok((response.status().as_u16(), body))
        });
        answer.map_err(|error| match error {
            ureq::Error::BodyExceedsLimit(_) => too_large(path),
            error => failure(url, web::explain(error)),
        })
    };
    let mut last = Err(failure("", "it has no URL".into()));
    for url in &config.urls {
        last = from(url);
        if matches!(last, Ok((..500, _))) {
            break;
        }
    }
    last
}
