//! Encodes the records of one call, or the outputs of one write, in Schema Registry's formats.

use std::{collections::HashMap, sync::Arc, time::Instant};

use bytes::Bytes;

use super::{
    input::Json,
    json::shortened,
    query::Query,
    registry::{Lookup, Registry},
};
use crate::model::{
    Encode, Header, NewRecord, Part, Problem, Reason, SchemaChoice, TopicName, limits,
};

/// It asks the instance's cache once for each schema, so all its records get the same latest one.
pub struct Encoder<'a> {
    registry: &'a Registry,
    began: Instant,
    lookups: HashMap<Query, Lookup>,
    /// For the key and for the value: what the last record chose, which the next usually does too.
    recent: [Option<Chosen>; 2],
    /// How many more bytes it may write.
    room: usize,
}

struct Chosen {
    topic: TopicName,
    encode: Arc<Encode>,
    query: Query,
    lookup: Lookup,
}

/// With the header that names its schema, if a prefix does not.
type Encoded = (Vec<u8>, Option<Vec<u8>>);

impl<'a> Encoder<'a> {
    pub fn new(registry: &'a Registry) -> Self {
        Self {
            registry,
            began: Instant::now(),
            lookups: HashMap::new(),
            recent: [None, None],
            room: limits::ENCODED_CALL_BYTES,
        }
    }

    /// A problem says which record it is about, by its `index`.
    pub async fn encode(
        &mut self,
        topic: &TopicName,
        index: usize,
        encode: &Arc<Encode>,
        record: &mut NewRecord,
    ) -> Result<(), Problem> {
        tokio::task::coop::consume_budget().await;
        for (part, choice, payload) in [
            (Part::Key, &encode.key, &mut record.key),
            (Part::Value, &encode.value, &mut record.value),
        ] {
            let (Some(choice), Some(json)) = (choice, payload) else {
                continue;
            };
            let encoded = self.encode_part((topic, encode, part), choice, json).await;
            let with_place = |problem: Problem| {
                problem
                    .reason
                    .because(format!("records[{index}].{part}: {}", problem.message))
            };
            if let Some((bytes, header)) = encoded.map_err(with_place)? {
                *json = bytes.into();
                set_header(&mut record.headers, part.schema_header(), header);
            }
        }
        Ok(())
    }

    /// Unset if the part is written as it is.
    async fn encode_part(
        &mut self,
        (topic, encode, part): (&TopicName, &Arc<Encode>, Part),
        choice: &SchemaChoice,
        json: &[u8],
    ) -> Result<Option<Encoded>, Problem> {
        let recent = self.recent[part as usize].take();
        let mut chosen = match recent.filter(|it| it.topic == *topic && it.encode == *encode) {
            Some(chosen) => chosen,
            None => self.choose(topic, encode, part, choice).await?,
        };
        let mut encoded = apply(&chosen, choice, json);
        // The schema that it was meant for may have been registered a moment ago.
        if encoded.is_err() && chosen.lookup.outage().is_none() {
            chosen.lookup = self
                .registry
                .lookup_since(&chosen.query, Some(self.began))
                .await;
            self.lookups
                .insert(chosen.query.clone(), chosen.lookup.clone());
            encoded = apply(&chosen, choice, json);
        }
        self.recent[part as usize] = Some(chosen);
        let encoded = encoded?;
        let size = encoded.as_ref().map_or(0, |(bytes, _)| bytes.len());
        self.room = self.room.checked_sub(size).ok_or_else(|| {
            let most = limits::ENCODED_CALL_BYTES / limits::MIB;
            Reason::RecordTooLarge.because(format!(
                "with it, the records are larger than {most} MiB once encoded"
            ))
        })?;
        Ok(encoded)
    }

    async fn choose(
        &mut self,
        topic: &TopicName,
        encode: &Arc<Encode>,
        part: Part,
        choice: &SchemaChoice,
    ) -> Result<Chosen, Problem> {
        self.registry.config()?;
        let subject = (choice.subject.clone()).unwrap_or_else(|| part.subject_of(topic));
        let query = Query::Chosen(subject, choice.version);
        let lookup = match self.lookups.get(&query) {
            Some(lookup) => lookup.clone(),
            None => self.registry.lookup(&query).await,
        };
        self.lookups.insert(query.clone(), lookup.clone());
        Ok(Chosen {
            topic: topic.clone(),
            encode: encode.clone(),
            query,
            lookup,
        })
    }
}

fn apply(chosen: &Chosen, choice: &SchemaChoice, json: &[u8]) -> Result<Option<Encoded>, Problem> {
    let (id, schema) = match &chosen.lookup.schema {
        Err(problem) if choice.is_optional && problem.reason == Reason::SchemaNotFound => {
            // A decoded key would lose its schema and its partition without a word.
            if json.starts_with(b"{") | json.starts_with(b"\"") && Json::parse(json).is_ok() {
                let fault = "the key is JSON; to write it as it is, set `encode.key.plain`";
                return Err(problem
                    .reason
                    .because(format!("{}, and {fault}", problem.message)));
            }
            return Ok(None);
        }
        found => found.as_ref().map_err(Problem::clone)?,
    };
    let (mut name, mut payload) = (id.to_bytes(), Vec::with_capacity(json.len()));
    let written = schema.encode(json, choice.type_name.as_deref(), &mut name, &mut payload);
    written.map_err(|misfit| {
        let (query, misfit) = (&chosen.query, misfit.to_string());
        Reason::InvalidArgument.because(format!("{} (encoding with {query})", shortened(&misfit)))
    })?;
    if choice.is_in_header {
        return Ok(Some((payload, Some(name))));
    }
    payload.splice(..0, name);
    Ok(Some((payload, None)))
}

/// A header that was copied from another record would win over the prefix, and name a wrong schema.
fn set_header(headers: &mut Vec<Header>, key: &'static str, value: Option<Vec<u8>>) {
    match (
        value.map(Bytes::from),
        headers.iter_mut().rfind(|it| it.key == key),
    ) {
        (None, _) => headers.retain(|it| it.key != key),
        (value, Some(last)) => last.value = value,
        (value, None) => headers.push(Header {
            key: key.into(),
            value,
        }),
    }
}
