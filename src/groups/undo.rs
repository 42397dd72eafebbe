//! Restores the offsets from before a group's last reset or deletion.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{
    Change, Groups, Reset, Target,
    log::{Before, Decoded, LastOperation, LogEntry, Operation, OperationFinder, decode, head},
    retry::{all_watermarks, topics},
};
use crate::{
    kafka::{FetchMode, Readers},
    model::{Isolation, OFFSETS_TOPIC, Problem, Reason, Record, StoredOffsets, TopicPartition},
    topics::Catalog,
};

impl Groups {
    pub async fn last_operation(
        &self,
        readers: &Readers,
        id: &str,
        deadline: Instant,
    ) -> Result<Operation, Problem> {
        let catalog = topics(&self.watcher, deadline).await?;
        let log = [TopicPartition::new(
            OFFSETS_TOPIC,
            self.locate(id, deadline).await?.partition,
        )];
        let bounds = all_watermarks(&self.admin, &log, deadline).await?[&log[0]];
        let range = BTreeMap::from([(
            log[0].clone(),
            bounds.log_start_offset..bounds.last_stable_offset,
        )]);
        let find = async || {
            let mut scan = readers.scan(FetchMode::LongPoll, Isolation::ReadCommitted, &range);
            let mut finder = OperationFinder::default();
            while let Some(records) = scan.next().await? {
                for (_, record) in records {
                    let time_ms = record.timestamp_ms.unwrap_or_default();
                    finder.add(
                        record.position.offset,
                        time_ms,
                        entry(&record, id, &catalog),
                    );
                }
            }
            Ok::<_, Problem>(finder.finish())
        };
        // Compaction can overtake a reader, which then has an old commit without the next.
        match (find().await?, find().await?) {
            (LastOperation::Found(first), LastOperation::Found(second)) if first == second => {
                Ok(first)
            }
            (_, LastOperation::Never) => Err(Reason::NothingToUndo.because(format!(
                "the offsets log shows no reset or deletion of group {id:?}"
            ))),
            _ => Err(Reason::HistoryRemoved.because(format!(
                "the offsets log does not show the offsets of group {id:?} from before its last \
                 reset or deletion: there was none, or compaction has removed them. If topicwire \
                 made the change, its log has them, for `groups reset --from-file`"
            ))),
        }
    }

    /// With no `cause` for the log, it is a dry run.
    pub async fn undo(
        &self,
        id: &str,
        operation: Operation,
        cause: Option<&str>,
        deadline: Instant,
    ) -> Result<Reset, Problem> {
        let present = self.committed(id, deadline).await?;
        let mut commits = StoredOffsets::new();
        let mut left = Vec::new();
        for (partition, before) in operation.before {
            match before {
                Before::Commit(stored) => drop(commits.insert(partition, stored)),
                _ => left.push(Change {
                    old: present.get(&partition).map(|stored| stored.position.offset),
                    new: Err(Reason::NoCommittedOffset.because(
                        "it had no offset before; `groups delete-offsets` removes this one",
                    )),
                    clamped: false,
                    partition,
                }),
            }
        }
        let mut reset = self
            .reset(id, &Target::Restore(commits), cause, deadline)
            .await?;
        reset.changes.extend(left);
        Ok(reset)
    }
}

/// Leaves out topics that are gone. Kafka deletes their offsets, and nothing can restore those.
fn entry(record: &Record, group: &str, catalog: &Catalog) -> Option<LogEntry> {
    let key = record
        .key()
        .filter(|key| head(key).1.as_deref() == Some(group))?;
    match decode(key, record.value())? {
        Decoded::Entry(LogEntry::OffsetDeleted(partition))
            if catalog.topic_of(&partition).is_none() =>
        {
            None
        }
        Decoded::Entry(entry) => Some(entry),
        Decoded::MemberAssignment(..) => None,
    }
}
