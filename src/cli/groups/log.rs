//! `topicwire groups log`.

use std::io::{self, Write};

use anyhow::bail;
use base64::{Engine, engine::general_purpose::STANDARD};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Client, Selection, assignment, member_json, protocol};
use crate::{
    api::v1::{self, position::At, watch_offsets_log_response::Entry},
    cli::{
        client::{answer, failure},
        output::{Columns, Format, or_dash, partition_json, time, time_json},
        position::{PositionArg, parse_position},
    },
    model::text::json_line,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    groups: Selection,

    /// Where to begin: earliest, latest, a time (2026-03-01T12:00Z) or an age (15m)
    /// [default: earliest with --stop-at-end, else latest]
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    from: Option<PositionArg>,

    /// Stop at the end that the log has now
    #[arg(long)]
    stop_at_end: bool,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn run(mut client: Client, options: Options) -> anyhow::Result<()> {
    let at = match options.from {
        Some(PositionArg::Offset(_)) => {
            bail!("--from takes no offset here: each partition has its own")
        }
        Some(PositionArg::At(at)) => at,
        None if options.stop_at_end => At::Earliest(true),
        None => At::Latest(true),
    };
    let request = v1::WatchOffsetsLogRequest {
        groups: options.groups.filter(),
        start: Some(v1::Position { at: Some(at) }),
        stop_at_end: options.stop_at_end,
    };
    let mut stream = answer(client.watch_offsets_log(request)).await?;
    let mut columns = Columns(vec![24, 8, 16, 16]);
    if options.format == Format::Table {
        let headings = ["TIME", "AT", "GROUP", "EVENT", "DETAILS"];
        writeln!(io::stdout(), "{}", columns.line(&headings))?;
    }
    while let Some(logged) = stream.message().await.map_err(failure)? {
        let Some((event, details, fields)) = logged.entry.as_ref().and_then(describe_entry) else {
            continue;
        };
        let line = match options.format {
            Format::Json => json_line(&json!({
                "group_id": logged.group_id,
                "log_partition": logged.log_partition,
                "log_offset": logged.log_offset,
                "log_time": time_json(logged.log_time),
                "event": event,
                "entry": fields,
            })),
            Format::Table => columns.line(&[
                time(logged.log_time).map_or("-".into(), |time| format!("{time:.3}")),
                format!("{}@{}", logged.log_partition(), logged.log_offset()),
                or_dash(&logged.group_id),
                event.to_owned(),
                details,
            ]),
        };
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(())
}

/// The entry's name, and the entry for people and for programs.
fn describe_entry(entry: &Entry) -> Option<(&'static str, String, Value)> {
    Some(match entry {
        Entry::OffsetCommit(commit) => {
            let details = format!(
                "{}:{} at {} {}",
                commit.topic,
                commit.partition(),
                commit.offset(),
                commit.metadata
            );
            let fields = json!({
                "topic": commit.topic,
                "partition": commit.partition,
                "offset": commit.offset,
                "leader_epoch": commit.leader_epoch,
                "metadata": commit.metadata,
                "commit_time": time_json(commit.commit_time),
                "expire_time": time_json(commit.expire_time),
            });
            ("offset-commit", details.trim_end().to_owned(), fields)
        }
        Entry::OffsetDeleted(partition) => (
            "offset-deleted",
            format!("{}:{}", partition.topic, partition.partition()),
            partition_json(partition),
        ),
        Entry::GroupMetadata(group) => {
            let members = group.members.iter().map(member).join(", ");
            let details = match group.protocol() {
                v1::GroupProtocol::Consumer => format!("epoch {}", group.generation),
                _ if members.is_empty() => format!("generation {}, no members", group.generation),
                _ => format!(
                    "generation {} by {}: {members}",
                    group.generation, group.assignor
                ),
            };
            let fields = json!({
                "protocol": protocol(group.protocol()),
                "protocol_type": group.protocol_type,
                "generation": group.generation,
                "assignor": group.assignor,
                "leader_id": group.leader_id,
                "members": group.members.iter().map(member_json).collect::<Value>(),
            });
            ("group-metadata", details, fields)
        }
        Entry::MetadataDeleted(deleted_protocol) => {
            let protocol = protocol((*deleted_protocol).try_into().unwrap_or_default());
            let fields = json!({"protocol": protocol});
            ("metadata-deleted", protocol, fields)
        }
        Entry::MemberChanged(changed) => ("member-changed", member(changed), member_json(changed)),
        Entry::MemberLeft(id) => ("member-left", id.clone(), json!({"member_id": id})),
        Entry::Undecoded(undecoded) => {
            let size = undecoded
                .value
                .as_ref()
                .map(|value| format!("{} bytes", value.len()));
            let details = format!(
                "type {}, {}",
                undecoded.record_type,
                size.as_deref().unwrap_or("tombstone")
            );
            let fields = json!({
                "record_type": undecoded.record_type,
                "key_base64": STANDARD.encode(&undecoded.key),
                "value_base64": undecoded.value.as_ref().map(|value| STANDARD.encode(value)),
            });
            ("undecoded", details, fields)
        }
        Entry::Heartbeat(_) => return None,
    })
}

fn member(member: &v1::Member) -> String {
    // A classic member's id begins with its client's, and a KIP-848 member's does not.
    let client = (!member.member_id.starts_with(&member.client_id)).then_some(&member.client_id);
    let name = [Some(&member.member_id), client]
        .into_iter()
        .flatten()
        .join(" ");
    format!("{name} [{}]", assignment(member))
}
