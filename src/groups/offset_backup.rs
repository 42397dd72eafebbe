//! The log line that records offsets before they are destroyed. See `docs/groups.md`.

use serde_json::{Value, json};

use super::CommitMetadata;
use crate::model::{StoredOffset, TopicPartition, text::json_line};

/// Logged whatever the log's filter says.
pub const TARGET: &str = "receipts";

/// Ends with the start of the JSON. Users' text cannot forge it, as the log escapes its quotes.
pub const MARK: &str = r#"offsets={"group_id":"#;

pub(super) fn log<'a>(
    action: &str,
    group: &str,
    offsets: impl IntoIterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
    cause: &str,
) {
    let row = |(partition, stored): (&TopicPartition, &StoredOffset)| {
        let mut row = json!({
            "topic": &*partition.topic,
            "partition": partition.index,
            "offset": stored.position.offset,
        });
        if let Some(id) = CommitMetadata::read(&stored.metadata).topic_id {
            row["topic_id"] = id.to_string().into();
        }
        row
    };
    let committed: Value = offsets.into_iter().map(row).collect();
    let offsets = json_line(&json!({"group_id": group, "committed": committed}));
    // In the message, where no terminal colour comes between the mark's words.
    tracing::info!(target: TARGET, cause, "{action}: offsets={offsets}");
}
