//! The instance's cache of schemas. Sessions that need the same one share its lookup.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::{
    client,
    json::shortened,
    query::{Query, Tie},
    schema::{Purpose, Schema},
};
use crate::{
    kafka::{RegistryConfig, Settings},
    model::{Problem, Reason, SchemaId, SchemaVersion, limits::MIB},
};

/// Of schemas' texts.
const CACHE_BYTES: usize = 16 * MIB;
/// What an entry counts for beside its text. It bounds the ids that are remembered as unknown.
const ENTRY_BYTES: usize = 512;
/// An id may only have been too new for the registry's node that answered.
const REFUSAL_LIFE: Duration = Duration::from_secs(30);
/// A subject gets new versions, and can be deleted and made again.
const SUBJECT_LIFE: Duration = Duration::from_secs(5);
const OUTAGE_LIFE: Duration = Duration::from_secs(1);
const CONCURRENT_LOOKUPS: usize = 8;
/// The parsers recurse through a schema's nesting and references.
const STACK_BYTES: usize = 128 * MIB;

/// What the registry answered to one query.
#[derive(Clone)]
pub struct Lookup {
    pub schema: Result<(SchemaId, Arc<Schema>), Problem>,
    pub tie: Tie,
    asked_at: Instant,
    /// Unset for an answer that never changes.
    pub expires: Option<Instant>,
    pub bytes: usize,
}

type CacheEntry = Arc<tokio::sync::Mutex<Option<Lookup>>>;

struct Cache {
    /// Each with its size.
    entries: LruCache<Query, (CacheEntry, usize)>,
    bytes: usize,
}

pub struct Registry {
    settings: Settings,
    cache: Mutex<Cache>,
    permits: Arc<Semaphore>,
}

impl Lookup {
    pub fn is_current(&self, now: Instant) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }

    /// Set if the registry gave no answer, so that nothing is known of the schema.
    pub fn outage(&self) -> Option<&Problem> {
        (self.schema.as_ref().err()).filter(|problem| problem.reason == Reason::RegistryUnavailable)
    }

    fn of(query: &Query, fetched: client::Fetched, asked_at: Instant) -> Self {
        let bytes = ENTRY_BYTES + fetched.source.bytes();
        let parsed = match fetched.rule {
            Some(rule) => Err(format!(
                "it has the rule {rule:?}, which only Confluent's serializers can apply"
            )),
            None => Schema::parse(fetched.source, query.purpose()),
        };
        let tie = query.tie(&fetched.subjects, parsed.as_ref().ok());
        let schema = match parsed {
            Ok(schema) => Ok((fetched.id, schema.into())),
            Err(cause) => {
                return Self {
                    tie,
                    ..Self::failed(query, unusable(query, &cause), asked_at)
                };
            }
        };
        let life = match query.version() {
            SchemaVersion::Latest | SchemaVersion::Number(_) => Some(SUBJECT_LIFE),
            SchemaVersion::Id(_) => {
                (query.is_for_key() && tie != Tie::Topic).then_some(REFUSAL_LIFE)
            }
        };
        let expires = life.map(|life| Instant::now() + life);
        Self {
            schema,
            tie,
            asked_at,
            expires,
            bytes,
        }
    }

    fn failed(query: &Query, problem: Problem, asked_at: Instant) -> Self {
        let life = match (problem.reason, query.purpose()) {
            (Reason::RegistryUnavailable, _) => OUTAGE_LIFE,
            (_, Purpose::Encoding) => SUBJECT_LIFE,
            (_, Purpose::Decoding) => REFUSAL_LIFE,
        };
        Self {
            schema: Err(problem),
            tie: Tie::None,
            asked_at,
            expires: Some(Instant::now() + life),
            bytes: ENTRY_BYTES,
        }
    }
}

impl Cache {
    fn put(&mut self, query: &Query, entry: &CacheEntry, bytes: usize) {
        let replaced = self.entries.put(query.clone(), (entry.clone(), bytes));
        self.bytes = self.bytes + bytes - replaced.map_or(0, |(_, bytes)| bytes);
        while self.bytes > CACHE_BYTES
            && let Some((_, (_, bytes))) = self.entries.pop_lru()
        {
            self.bytes -= bytes;
        }
    }

    fn entry(&mut self, query: &Query) -> CacheEntry {
        let known = self.entries.get(query).map(|(entry, _)| entry.clone());
        known.unwrap_or_else(|| {
            let entry = CacheEntry::default();
            self.put(query, &entry, ENTRY_BYTES);
            entry
        })
    }
}

impl Registry {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            cache: Mutex::new(Cache {
                entries: LruCache::unbounded(),
                bytes: 0,
            }),
            permits: Semaphore::new(CONCURRENT_LOOKUPS).into(),
        }
    }

    pub fn config(&self) -> Result<Arc<RegistryConfig>, Problem> {
        self.settings.registry().ok_or_else(|| {
            Reason::NoSchemaRegistry
                .because("this instance cannot decode or encode, since it has no --schema-registry")
        })
    }

    pub async fn lookup(&self, query: &Query) -> Lookup {
        self.lookup_since(query, None).await
    }

    /// An answer that can change counts only if it was asked for after `since`.
    pub(super) async fn lookup_since(&self, query: &Query, since: Option<Instant>) -> Lookup {
        let entry = self.cache.lock().entry(query);
        let mut known = entry.lock().await;
        let now = Instant::now();
        let is_fresh = |it: &&Lookup| {
            it.is_current(now) && (it.expires.is_none() || since <= Some(it.asked_at))
        };
        if let Some(lookup) = known.as_ref().filter(is_fresh) {
            return lookup.clone();
        }
        let loaded = self.load(query.clone(), now).await;
        let lookup = loaded.unwrap_or_else(|problem| Lookup::failed(query, problem, now));
        self.cache.lock().put(query, &entry, lookup.bytes);
        known.insert(lookup).clone()
    }

    /// Its thread ends by the HTTP client's timeouts, and keeps its permit until then.
    async fn load(&self, query: Query, asked_at: Instant) -> Result<Lookup, Problem> {
        let unavailable = |cause: String| Reason::RegistryUnavailable.because(cause);
        let config = (self.config()).map_err(|problem| unavailable(problem.message))?;
        let permit = self.permits.clone().acquire_owned().await;
        let (sender, receiver) = oneshot::channel();
        let crash = unusable(&query, "its parser failed");
        let work = move || {
            let fetched = client::fetch(&config, &query);
            sender
                .send(fetched.map(|it| Lookup::of(&query, it, asked_at)))
                .ok();
            drop(permit);
        };
        let thread = thread::Builder::new().name("schema-lookup".into());
        (thread.stack_size(STACK_BYTES).spawn(work))
            .map_err(|error| unavailable(format!("no thread can look a schema up: {error}")))?;
        receiver.await.map_err(|_| crash)?
    }
}

fn unusable(query: &Query, cause: &str) -> Problem {
    Reason::SchemaUnusable.because(format!("{query} cannot be used: {}", shortened(cause)))
}
