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
    schema::{Schema, shortened},
};
use crate::{
    kafka::{RegistryConfig, Settings},
    model::{Problem, Reason, SchemaId, limits::MIB},
};

/// Of schemas' texts.
const CACHE_BYTES: usize = 16 * MIB;
/// What an entry counts for beside its text. It bounds the ids that are remembered as unknown.
const ENTRY_BYTES: usize = 512;
/// An id may only have been too new for the registry's node that answered.
const REFUSAL_LIFE: Duration = Duration::from_secs(30);
const OUTAGE_LIFE: Duration = Duration::from_secs(1);
const CONCURRENT_LOOKUPS: usize = 8;
/// The parsers recurse through a schema's nesting and references.
const STACK_BYTES: usize = 128 * MIB;

/// What the registry said of one id.
#[derive(Clone)]
pub struct Lookup {
    pub schema: Result<Arc<Schema>, Problem>,
    /// Unset for a schema, which never changes.
    pub expires: Option<Instant>,
    pub bytes: usize,
}

type CacheEntry = Arc<tokio::sync::Mutex<Option<Lookup>>>;

struct Cache {
    /// Each with its size.
    entries: LruCache<SchemaId, (CacheEntry, usize)>,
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

    /// Set if the registry gave no answer, so that nothing is known of the id.
    pub fn outage(&self) -> Option<&Problem> {
        (self.schema.as_ref().err()).filter(|problem| problem.reason == Reason::RegistryUnavailable)
    }

    fn failed(problem: Problem) -> Self {
        let life = match problem.reason {
            Reason::RegistryUnavailable => OUTAGE_LIFE,
            _ => REFUSAL_LIFE,
        };
        Self {
            schema: Err(problem),
            expires: Some(Instant::now() + life),
            bytes: ENTRY_BYTES,
        }
    }
}

impl Cache {
    fn put(&mut self, id: SchemaId, entry: &CacheEntry, bytes: usize) {
        let replaced = self.entries.put(id, (entry.clone(), bytes));
        self.bytes = self.bytes + bytes - replaced.map_or(0, |(_, bytes)| bytes);
        while self.bytes > CACHE_BYTES
            && let Some((_, (_, bytes))) = self.entries.pop_lru()
        {
            self.bytes -= bytes;
        }
    }

    fn entry(&mut self, id: SchemaId) -> CacheEntry {
        let known = self.entries.get(&id).map(|(entry, _)| entry.clone());
        known.unwrap_or_else(|| {
            let entry = CacheEntry::default();
            self.put(id, &entry, ENTRY_BYTES);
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
                .because("this instance cannot decode, since it has no --schema-registry")
        })
    }

    pub async fn lookup(&self, id: SchemaId) -> Lookup {
        let entry = self.cache.lock().entry(id);
        let mut known = entry.lock().await;
        if let Some(lookup) = (known.as_ref()).filter(|lookup| lookup.is_current(Instant::now())) {
            return lookup.clone();
        }
        let lookup = self.load(id).await.unwrap_or_else(Lookup::failed);
        self.cache.lock().put(id, &entry, lookup.bytes);
        known.insert(lookup).clone()
    }

    /// Its thread ends by the HTTP client's timeouts, and keeps its permit until then.
    async fn load(&self, id: SchemaId) -> Result<Lookup, Problem> {
        let unavailable = |cause: String| Reason::RegistryUnavailable.because(cause);
        let unusable = move |cause: &str| {
            Reason::SchemaUnusable
                .because(format!("schema {id} cannot be used: {}", shortened(cause)))
        };
        let config = (self.config()).map_err(|problem| unavailable(problem.message))?;
        let permit = self.permits.clone().acquire_owned().await;
        let (sender, receiver) = oneshot::channel();
        let work = move || {
            let loaded = client::fetch(&config, id).and_then(|source| {
                let bytes = ENTRY_BYTES + source.bytes();
                let schema = Schema::parse(source).map_err(|cause| unusable(&cause))?;
                Ok(Lookup {
                    schema: Ok(schema.into()),
                    expires: None,
                    bytes,
                })
            });
            sender.send(loaded).ok();
            drop(permit);
        };
        let thread = thread::Builder::new().name("schema-lookup".into());
        (thread.stack_size(STACK_BYTES).spawn(work))
            .map_err(|error| unavailable(format!("no thread can look schema {id} up: {error}")))?;
        receiver.await.map_err(|_| unusable("its parser failed"))?
    }
}
