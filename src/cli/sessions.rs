//! `topicwire sessions`.

use serde_json::{Value, json};

use super::{
    arguments::Execution,
    client::{all_pages, answer, operator},
    connection::{Server, connect},
    output::{
        Format, Row, first_line, offset_text, or_dash, partition_json, print_all, remark,
        remark_on, time_json, time_text,
    },
};
use crate::api::v1::{self, consumer_service_client::ConsumerServiceClient};

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,

    /// Only the sessions of this group; repeatable
    #[arg(long, value_name = "ID")]
    group: Vec<String>,

    /// Only the sessions of the instance that answers
    #[arg(long)]
    local: bool,

    #[arg(long, global = true, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Drain one session. Its client is told to open again
    End {
        /// The session's id
        session: String,

        #[command(flatten)]
        execution: Execution,
    },
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<()> {
    let channel = connect(server).await?;
    if let Some(Command::End { session, execution }) = options.command {
        let request = v1::EndSessionRequest {
            session_id: session,
            dry_run: !execution.execute,
        };
        let session = answer(operator(channel).end_session(request))
            .await?
            .session;
        print_all(options.format, session.as_slice())?;
        if execution.execute {
            remark("it is draining, and ends within its drain_timeout");
        }
        return execution.conclude(1, 0);
    }
    let mut client = ConsumerServiceClient::new(channel);
    let mut problems = Vec::new();
    let mut request = v1::ListSessionsRequest {
        groups: (!options.group.is_empty()).then(|| v1::GroupFilter {
            ids: options.group,
            ..Default::default()
        }),
        all_replicas: !options.local,
        ..Default::default()
    };
    let sessions = all_pages(async |token| {
        request.page_token = token;
        let page = client.list_sessions(request.clone()).await?.into_inner();
        problems.extend(page.problems);
        Ok((page.sessions, page.next_page_token))
    });
    print_all(options.format, &sessions.await?)?;
    problems.sort_by(|a, b| a.message.cmp(&b.message));
    problems.dedup();
    remark_on(&problems);
    // No failure: scripts that asked one instance go on working when it gets peers.
    if !problems.is_empty() {
        remark("the list is incomplete");
    }
    Ok(())
}

impl Row for v1::Session {
    const HEADINGS: &[&str] = &[
        "SESSION",
        "CLIENT",
        "GROUP",
        "PEER",
        "TOPICS",
        "PARTITIONS",
        "DELIVERED",
        "UNACKED",
        "OLDEST UNACKED",
        "RETRIES",
        "NEXT DUE",
        "CIRCUIT",
        "REPLICA",
        "LAST NACK",
    ];

    fn cells(&self) -> Vec<String> {
        let oldest = self.oldest_unacked.as_ref().map(|oldest| {
            let age = self.oldest_unacked_age.unwrap_or_default().seconds;
            format!("{} for {age}s", offset_text(oldest))
        });
        vec![
            self.session_id.clone(),
            or_dash(&self.client_id),
            or_dash(&self.group_id),
            or_dash(&self.peer),
            match &self.topics[..] {
                [first, _, _, _, ..] => format!("{first} and {} more", self.topics.len() - 1),
                topics => or_dash(&topics.join(",")),
            },
            self.partitions.len().to_string(),
            self.delivered_records.to_string(),
            self.unacked_records.to_string(),
            or_dash(&oldest.unwrap_or_default()),
            self.waiting_retries.to_string(),
            time_text(self.next_retry_time),
            match self.circuit_open_time {
                Some(since) => format!("open since {}", time_text(Some(since))),
                None => or_dash(""),
            },
            or_dash(&self.replica),
            or_dash(&first_line(&self.last_nack_reason)),
        ]
    }

    fn json(&self) -> Value {
        let oldest = self.oldest_unacked.as_ref().map(|oldest| {
            let age = self.oldest_unacked_age.unwrap_or_default();
            json!({
                "topic": oldest.topic,
                "partition": oldest.partition,
                "offset": oldest.offset,
                "age_ms": age.seconds * 1000 + i64::from(age.nanos) / 1_000_000,
            })
        });
        json!({
            "session_id": self.session_id,
            "client_id": self.client_id,
            "replica": self.replica,
            "dead_letter_topic": self.dead_letter_topic,
            "peer": self.peer,
            "group_id": self.group_id,
            "open_time": time_json(self.open_time),
            "topics": self.topics,
            "partitions": self.partitions.iter().map(partition_json).collect::<Value>(),
            "delivered_records": self.delivered_records,
            "unacked_records": self.unacked_records,
            "oldest_unacked": oldest,
            "waiting_retries": self.waiting_retries,
            "next_retry_time": time_json(self.next_retry_time),
            "circuit_open_time": time_json(self.circuit_open_time),
            "last_nack_reason": self.last_nack_reason,
        })
    }
}
