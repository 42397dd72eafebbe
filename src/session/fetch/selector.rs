//! Decides of one record whether a session gets it, and decodes it. Does no I/O.
//!
//! Invariant: a condition on what cannot be decoded drops no record.

use std::{collections::HashMap, sync::Arc, time::Instant};

use serde_json::value::RawValue;

use crate::{
    model::{
        Decoded, Decoding, Framed, Part, Provenance, Reason, Record, RecordFilter, TopicName,
        limits,
    },
    schemas::{Lookup, Query, Tie},
    session::api::Spec,
};

/// A session that has met more schemas asks the instance's cache again.
const KEPT_SCHEMA_BYTES: usize = 2 * limits::SCHEMA_BYTES;
const KEPT_SCHEMAS: usize = 4096;
/// For the batch, the record's origin, and what describes its decoding.
const DELIVERY_FRAMING: usize = 2048;

pub struct Selector {
    filter: Option<Arc<RecordFilter>>,
    decodes: bool,
    max_message_bytes: usize,
    schemas: HashMap<Query, Lookup>,
    /// The schema that the next record waits for, and whether its lookup has begun.
    awaited: Option<(Query, bool)>,
    /// The bytes that decoding has written, since the caller last took this.
    pub work: usize,
}

pub enum Verdict {
    Drop,
    /// With its decoding, if any part has one.
    Send(Option<Arc<Decoded>>),
}

impl Selector {
    /// Unset for a session that gets every record as it is.
    pub fn of(spec: &Spec) -> Option<Self> {
        (spec.filter.is_some() || spec.decodes).then(|| Self {
            filter: spec.filter.clone(),
            decodes: spec.decodes,
            max_message_bytes: spec.delivery.window.max_message_bytes,
            schemas: HashMap::new(),
            awaited: None,
            work: 0,
        })
    }

    /// Whether judging the record may take much memory.
    #[inline]
    pub fn copies_large(&self, record: &Record) -> bool {
        let is_framed = |part| Framed::of(record, part).is_some();
        self.decodes && record.is_large() && (is_framed(Part::Key) || is_framed(Part::Value))
    }

    pub fn awaits_schema(&self) -> bool {
        self.awaited.is_some()
    }

    /// A schema to look up. Answer with [`Selector::learn`].
    pub fn take_wanted(&mut self) -> Option<Query> {
        let (query, is_asked) = self.awaited.as_mut()?;
        (!std::mem::replace(is_asked, true)).then(|| query.clone())
    }

    /// After an outage it wants the schema again, if a record still needs it.
    pub fn learn(&mut self, query: Query, lookup: Lookup) {
        self.awaited = None;
        if lookup.outage().is_some() {
            return;
        }
        let bytes: usize = self.schemas.values().map(|known| known.bytes).sum();
        if bytes > KEPT_SCHEMA_BYTES || self.schemas.len() >= KEPT_SCHEMAS {
            self.schemas.clear();
        }
        self.schemas.insert(query, lookup);
    }

    /// Unset if it must learn a schema first. The cheap conditions come first, so a record
    /// that they drop waits for no registry.
    #[inline]
    pub fn judge(
        &mut self,
        now: Instant,
        record: &Record,
        topic: &TopicName,
        is_filtered: bool,
    ) -> Option<Verdict> {
        let filter = self.filter.as_deref().filter(|_| is_filtered);
        let key_matches = filter.is_none_or(|filter| filter.matches_key(record.key()));
        if !key_matches && !self.decodes
            || filter.is_some_and(|filter| !filter.matches_headers(record))
        {
            return Some(Verdict::Drop);
        }
        let mut work = 0;
        let verdict = self.judge_decoded(now, (record, topic), filter, key_matches, &mut work);
        self.work += work;
        verdict
            .map_err(|query| self.awaited = Some((query, false)))
            .ok()
    }

    fn judge_decoded(
        &self,
        now: Instant,
        read @ (record, _): (&Record, &TopicName),
        filter: Option<&RecordFilter>,
        key_matches: bool,
        work: &mut usize,
    ) -> Result<Verdict, Query> {
        let key = self.decode(now, read, Part::Key, work)?;
        let decoded_key_matches = |key: &Decoding| match (&key.json, filter) {
            (Ok(json), Some(filter)) => filter.matches_decoded_key(json),
            _ => true,
        };
        if !key_matches && !key.as_ref().is_some_and(decoded_key_matches) {
            return Ok(Verdict::Drop);
        }
        let mut value = self.decode(now, read, Part::Value, work)?;
        let filter = filter.filter(|filter| !filter.fields.is_empty());
        let check = |json: &str| match filter {
            Some(filter) => filter.matches_fields(json).ok(),
            None => serde_json::from_str::<&RawValue>(json).ok().map(|_| true),
        };
        let matches = match (&value, record.value()) {
            (_, None) => filter.is_none_or(|filter| filter.passes_tombstones),
            (Some(Decoding { json: Ok(json), .. }), _) if filter.is_some() => {
                check(json).unwrap_or(true)
            }
            (None, Some(bytes)) if filter.is_some() || self.decodes => {
                let matches = str::from_utf8(bytes).ok().and_then(check);
                value = matches.is_none().then(|| self.not_json());
                matches.unwrap_or(true)
            }
            _ => true,
        };
        Ok(match matches {
            true if key.is_none() && value.is_none() => Verdict::Send(None),
            true => Verdict::Send(Some(Decoded { key, value }.into())),
            false => Verdict::Drop,
        })
    }

    /// `work` has what the record's other part has taken.
    fn decode(
        &self,
        now: Instant,
        (record, topic): (&Record, &TopicName),
        part: Part,
        work: &mut usize,
    ) -> Result<Option<Decoding>, Query> {
        let Some(framed) = self.decodes.then(|| Framed::of(record, part)).flatten() else {
            return Ok(None);
        };
        // The schemas of a retry or a dead letter are those of the topic that it is from.
        let topic = Provenance::origin_of(record).unwrap_or_else(|| topic.clone());
        let query = Query::Named(framed.id, topic, part);
        let Some(known) = self.schemas.get(&query).filter(|it| it.is_current(now)) else {
            return Err(query);
        };
        let is_untied =
            part == Part::Key && framed.header_rest.is_none() && known.tie != Tie::Topic;
        let problem = match &known.schema {
            _ if is_untied && framed.may_be_plain() => return Ok(None),
            Err(problem) => problem.clone(),
            Ok(_) if is_untied && known.tie == Tie::None => Reason::SchemaNotFound.because(format!(
                "the key seems to name {query}, which the registry does not have for this topic's keys"
            )),
            Ok((_, schema)) => {
                let framing = DELIVERY_FRAMING.min(self.max_message_bytes / 2);
                let others = record.size() - framed.payload.len() + *work + framing;
                let room = self.max_message_bytes.saturating_sub(others);
                let (decoding, written) = schema.decode(&framed, room.min(limits::DECODED_BYTES));
                *work += written;
                return Ok(Some(decoding));
            }
        };
        Ok(Some(Decoding {
            schema_id: Some(framed.id),
            type_name: None,
            json: Err(problem),
        }))
    }

    fn not_json(&self) -> Decoding {
        Decoding {
            schema_id: None,
            type_name: None,
            json: Err(Reason::Undecodable.because(match self.decodes {
                true => "it is neither JSON nor in a format of Schema Registry's",
                false => {
                    "it is not JSON, so no condition on its fields applies; it may need `decode`"
                }
            })),
        }
    }
}
