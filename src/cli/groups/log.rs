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
        client::failure,
        output::{Columns, Format, or_dash, time, time_json},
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
    let mut stream = client
        .watch_offsets_log(request)
        .await
        .map_err(failure)?
        .into_inner();
    let mut columns = Columns::new(&[24, 8, 16, 16]);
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
                time(logged.log_time).map_or("-".into(), |it| format!("{it:.3}")),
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
        Entry::OffsetCommit(it) => {
            let details = format!(
                "{}:{} at {} {}",
                it.topic,
                it.partition(),
                it.offset(),
                it.metadata
            );
            let fields = json!({
                "topic": it.topic,
                "partition": it.partition,
                "offset": it.offset,
                "leader_epoch": it.leader_epoch,
                "metadata": it.metadata,
                "commit_time": time_json(it.commit_time),
                "expire_time": time_json(it.expire_time),
            });
            ("offset-commit", details.trim_end().to_owned(), fields)
        }
        Entry::OffsetDeleted(it) => (
            "offset-deleted",
            format!("{}:{}", it.topic, it.partition()),
            json!({"topic": it.topic, "partition": it.partition}),
        ),
        Entry::GroupMetadata(it) => {
            let members = it.members.iter().map(member).join(", ");
            let details = match it.protocol() {
                v1::GroupProtocol::Consumer => format!("epoch {}", it.generation),
                _ if members.is_empty() => format!("generation {}, no members", it.generation),
                _ => format!("generation {} by {}: {members}", it.generation, it.assignor),
            };
            let fields = json!({
                "protocol": protocol(it.protocol()),
                "protocol_type": it.protocol_type,
                "generation": it.generation,
                "assignor": it.assignor,
                "leader_id": it.leader_id,
                "members": it.members.iter().map(member_json).collect::<Value>(),
            });
            ("group-metadata", details, fields)
        }
        Entry::MetadataDeleted(it) => {
            let protocol = protocol((*it).try_into().unwrap_or_default());
            let fields = json!({"protocol": protocol});
            ("metadata-deleted", protocol, fields)
        }
        Entry::MemberChanged(it) => ("member-changed", member(it), member_json(it)),
        Entry::MemberLeft(id) => ("member-left", id.clone(), json!({"member_id": id})),
        Entry::Undecoded(it) => {
            let size = it.value.as_ref().map(|it| format!("{} bytes", it.len()));
            let details = format!(
                "type {}, {}",
                it.record_type,
                size.as_deref().unwrap_or("tombstone")
            );
            let fields = json!({
                "record_type": it.record_type,
                "key_base64": STANDARD.encode(&it.key),
                "value_base64": it.value.as_ref().map(|it| STANDARD.encode(it)),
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
