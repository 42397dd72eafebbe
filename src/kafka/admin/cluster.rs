//! Admin calls about partitions and brokers.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{
        Error,
        ffi::{Event, Request},
    },
    model::{Broker, Isolation, Partition, Position},
};

/// librdkafka merges the brokers' answers in quadratic time.
const PARTITIONS_PER_REQUEST: usize = 1000;

impl Admin {
    /// The offset at `position`, or `None` for a time after the last record. A partition whose
    /// leader did not answer is left out.
    pub async fn offsets(
        &self,
        partitions: &[Partition],
        position: Position,
        isolation: Isolation,
        deadline: Instant,
    ) -> Result<BTreeMap<Partition, Option<i64>>, Error> {
        const NO_SUCH_TIME: i64 = -1;
        let mut offsets = BTreeMap::new();
        for partitions in partitions.chunks(PARTITIONS_PER_REQUEST) {
            let request = Request::ListOffsets {
                partitions: partitions.to_vec(),
                position,
                isolation,
            };
            let entries = match self.call(request, deadline, |e| e.listed_offsets()).await {
                Err(error) if error.is_permanent() => return Err(error),
                answer => answer.unwrap_or_default(),
            };
            for entry in entries {
                match (entry.outcome, entry.stored.cursor.offset, position) {
                    (Err(error), ..) if error.is_permanent() => {
                        let message = format!("{}: {error}", entry.partition);
                        return Err(error.fault.because(message));
                    }
                    (Ok(()), offset @ 0.., _) => offsets.insert(entry.partition, Some(offset)),
                    (Ok(()), NO_SUCH_TIME, Position::Time(_)) => {
                        offsets.insert(entry.partition, None)
                    }
                    _ => None,
                };
            }
        }
        // The handle may not know yet of a new partition or leader. This tells it, for the retry.
        let unanswered = partitions.iter().filter(|p| !offsets.contains_key(p));
        if let Some(refresh) = Request::refresh(unanswered.map(|p| &p.topic)) {
            self.call(refresh, deadline, |_| Ok(())).await.ok();
        }
        Ok(offsets)
    }

    /// Whether the broker checks no rights. In doubt, no.
    pub async fn is_open_to_all(&self, broker: i32, deadline: Instant) -> bool {
        let read = |event: &Event| event.setting("authorizer.class.name");
        let authorizer = self.call(Request::BrokerSettings(broker), deadline, read);
        matches!(authorizer.await, Ok(Some(name)) if name.is_empty())
    }

    /// One item for each of the topic's partitions.
    pub async fn leaders(
        &self,
        topic: &str,
        deadline: Instant,
    ) -> Result<Vec<Option<Broker>>, Error> {
        let (names, broker) = (vec![topic.into()], None);
        let request = Request::DescribeTopics { names, broker };
        self.call(request, deadline, |event| event.leaders()).await
    }
}
