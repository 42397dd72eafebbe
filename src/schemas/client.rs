//! Gets a schema and its references from a registry. Its calls block.

use std::collections::HashSet;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::Deserialize;

use super::{
    json::shortened,
    query::Query,
    schema::{Purpose, Source},
};
use crate::{
    kafka::RegistryConfig,
    model::{Problem, Reason, SchemaId, SchemaVersion, limits},
    web,
};

/// Every registry has it, and any caller that is authenticated may read it.
const PROBE_PATH: &str = "/schemas/types";
const NOT_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    id: Option<i32>,
    /// With its context, unless that is the default one.
    subject: Option<String>,
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
    rule_set: Option<RuleSet>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i32,
}

/// What Confluent's serializers do to a record beside encoding it, such as encrypting it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuleSet {
    domain_rules: Option<Vec<Rule>>,
    encoding_rules: Option<Vec<Rule>>,
}

#[derive(Deserialize)]
struct Rule {
    name: Option<String>,
    mode: Option<String>,
    disabled: Option<bool>,
}

#[derive(Deserialize)]
struct SubjectVersion {
    subject: String,
}

pub struct Fetched {
    pub id: SchemaId,
    pub source: Source,
    /// For a key's schema: subjects that have it, without their contexts.
    pub subjects: Vec<String>,
    /// The name of a rule without which the schema must not be used for this purpose.
    pub rule: Option<String>,
}

/// Fails with [`Reason::RegistryUnavailable`] if a later call may do better.
pub fn fetch(config: &RegistryConfig, query: &Query) -> Result<Fetched, Problem> {
    let (subject, version) = (query.subject(), query.version());
    let encoded = encode(&subject);
    // An id is unique only within a context, and the subject tells the registry which one is meant.
    let path = match version {
        SchemaVersion::Id(SchemaId::Number(id)) => format!("/schemas/ids/{id}?subject={encoded}"),
        SchemaVersion::Id(SchemaId::Guid(guid)) => format!("/schemas/guids/{guid}"),
        SchemaVersion::Number(number) => format!("/subjects/{encoded}/versions/{number}"),
        SchemaVersion::Latest => format!("/subjects/{encoded}/versions/latest"),
    };
    let root = registered(config, &path, &query.to_string())?;
    let id = match version {
        SchemaVersion::Id(id) => Some(id),
        _ => root.id.map(SchemaId::Number),
    };
    let id = id.ok_or_else(|| {
        Reason::SchemaUnusable.because(format!("the registry sent no id for {query}"))
    })?;
    let mut source = Source {
        schema_type: root.schema_type.unwrap_or("AVRO".into()),
        text: root.schema,
        references: Vec::new(),
    };
    let needs_references = source.schema_type != "JSON" || query.purpose() == Purpose::Encoding;
    let references = root
        .references
        .filter(|list| needs_references && !list.is_empty());
    let is_ours = |found: &String| split_context(found).1 == subject;
    let mut subjects = Vec::from_iter(root.subject);
    if query.is_for_key() && !subjects.iter().any(is_ours)
        || subjects.is_empty() && references.is_some()
    {
        subjects.extend(subjects_of(config, id, &subject)?);
    }
    let context = split_context(subjects.first().unwrap_or(&subject)).0;
    add_references(
        config,
        (id, context),
        references,
        &mut HashSet::new(),
        &mut source,
    )?;
    Ok(Fetched {
        id,
        source,
        subjects: subjects
            .iter()
            .map(|it| split_context(it).1.to_owned())
            .collect(),
        rule: root
            .rule_set
            .unwrap_or_default()
            .needed_for(query.purpose()),
    })
}

impl RuleSet {
    /// Reading needs only the rules for a whole payload. A field that is encrypted stays so.
    fn needed_for(self, purpose: Purpose) -> Option<String> {
        let of_fields = self.domain_rules.filter(|_| purpose == Purpose::Encoding);
        let mut rules = self.encoding_rules.into_iter().chain(of_fields).flatten();
        let unrelated = if purpose == Purpose::Encoding {
            "READ"
        } else {
            "WRITE"
        };
        let needed =
            rules.find(|it| it.disabled != Some(true) && it.mode.as_deref() != Some(unrelated));
        needed.map(|rule| rule.name.unwrap_or_default())
    }
}

/// `:.eu:orders-value` has the context `:.eu:`.
fn split_context(subject: &str) -> (&str, &str) {
    let end = subject.strip_prefix(":.").and_then(|rest| rest.find(':'));
    subject.split_at(end.map_or(0, |end| end + ":.:".len()))
}

/// Encoded whole, so that no subject leads to another path.
fn encode(subject: &str) -> PercentEncode<'_> {
    utf8_percent_encode(subject, NOT_IN_NAMES)
}

/// It is empty if the registry does not say.
fn subjects_of(
    config: &RegistryConfig,
    id: SchemaId,
    subject: &str,
) -> Result<Vec<String>, Problem> {
    let SchemaId::Number(id) = id else {
        return Ok(Vec::new());
    };
    let path = format!(
        "/schemas/ids/{id}/versions?subject={}&deleted=true",
        encode(subject)
    );
    let versions: Vec<SubjectVersion> = match get(config, &path)? {
        (200, body) => serde_json::from_slice(&body).unwrap_or_default(),
        (400 | 403 | 404 | 405 | 422 | 501, _) => Vec::new(),
        (status, _) => return Err(unavailable(config, status)),
    };
    Ok(versions.into_iter().map(|it| it.subject).collect())
}

/// A subject that names no context is in that of the schema which refers to it.
fn add_references(
    config: &RegistryConfig,
    (id, context): (SchemaId, &str),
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
        let subject = match split_context(&subject) {
            ("", _) => format!("{context}{subject}"),
            _ => subject,
        };
        let path = format!(
            "/subjects/{}/versions/{version}?deleted=true",
            encode(&subject)
        );
        let what = format!(
            "version {version} of {}, to which schema {id} refers",
            shortened(&subject)
        );
        let referred = registered(config, &path, &what)?;
        source.references.push((name, referred.schema));
        let place = source.references.len() - 1;
        add_references(
            config,
            (id, split_context(&subject).0),
            referred.references,
            seen,
            source,
        )?;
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
