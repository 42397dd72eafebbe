//! One session's lookups of schemas, and what its client hears of a registry that is down.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    model::SchemaId,
    schemas::{Lookup, Registry},
    session::api::Notice,
};

const DELAY_AFTER_OUTAGE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SchemaLookups {
    in_outage: bool,
}

impl SchemaLookups {
    pub fn begin<'a>(
        &self,
        registry: &'a Registry,
        id: SchemaId,
    ) -> impl Future<Output = Lookup> + use<'a> {
        let is_repeated = self.in_outage;
        async move {
            if is_repeated {
                sleep(DELAY_AFTER_OUTAGE).await;
            }
            registry.lookup(id).await
        }
    }

    /// Gives one notice for each outage.
    pub fn finish(&mut self, id: SchemaId, lookup: &Lookup) -> Option<Notice> {
        let was_in_outage = std::mem::replace(&mut self.in_outage, lookup.outage().is_some());
        let problem = lookup.outage().filter(|_| !was_in_outage)?;
        let message = format!("the session waits for schema {id}: {problem}");
        Some(Notice::general(problem.reason.because(message)))
    }
}
