//! `topicwire consume`.

use std::collections::BTreeMap;

use tokio::{io::AsyncWriteExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Status;

use super::{
    client::{RECEIVE_BYTES, Reconnect, failure},
    connection::{Channel, Server, connect},
    interruption,
    output::{remark, remark_on},
    records::{Format, Printer},
    subscription::{self, is_in_group},
};
use crate::api::v1::{
    self, consumer_service_client::ConsumerServiceClient, position::At, subscribe_request::Command,
    subscribe_response::Event,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    subscription: subscription::Options,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<()> {
    let channel = connect(server).await?;
    let mut open = options.subscription.open(&channel).await?;
    open.text = options.format != Format::None;
    let stop = CancellationToken::new();
    let first_signal = interruption()?;
    let stopper = stop.clone();
    // The first signal closes the session in good order. A second does not wait for that.
    let signals = AbortOnDropHandle::new(tokio::spawn(async move {
        first_signal.await;
        stopper.cancel();
        interruption()?.await;
        anyhow::bail!("interrupted before the session had closed")
    }));
    let consumer = Consumer {
        open,
        stop,
        printer: Printer::new(options.format),
        positions: None,
        written: 0,
        reconnect: Reconnect::new(),
        output_error: None,
    };
    tokio::select! {
        outcome = consumer.run(server, channel) => outcome,
        outcome = signals => outcome?,
    }
}

struct Consumer {
    open: v1::Open,
    stop: CancellationToken,
    printer: Printer,
    /// The next record to write, by partition. Unset until the first Assigned.
    positions: Option<BTreeMap<(String, i32), v1::PartitionOffset>>,
    written: u64,
    reconnect: Reconnect,
    output_error: Option<std::io::Error>,
}

impl Consumer {
    async fn run(mut self, server: &Server, mut channel: Channel) -> anyhow::Result<()> {
        let stop = self.stop.clone();
        while let Err(status) = self.session(channel.clone()).await {
            if stop.is_cancelled() || self.open.limit > 0 && self.written >= self.open.limit {
                return Err(failure(status));
            }
            match stop.run_until_cancelled(self.reconnect.wait(status)).await {
                Some(waited) => waited?,
                None => break,
            }
            // A channel keeps the certificate that it was made with, and the file may be newer.
            if let Some(Ok(renewed)) = stop.run_until_cancelled(connect(server)).await {
                channel = renewed;
            }
        }
        self.output_error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// A group goes on from its commits. Without one, we say where we left off.
    fn next_open(&self) -> v1::Open {
        let mut open = self.open.clone();
        open.limit = open.limit.saturating_sub(self.written);
        if let Some(positions) = self.positions.as_ref().filter(|_| !is_in_group(&open)) {
            open.start_offsets = positions.values().cloned().collect();
            // What is not listed was created while we were disconnected.
            let at = Some(At::Earliest(true));
            open.start = Some(v1::Position { at });
        }
        open
    }

    async fn session(&mut self, channel: Channel) -> Result<(), Status> {
        let (commands, requests) = mpsc::channel(16);
        let send = async |command| {
            let request = v1::SubscribeRequest {
                command: Some(command),
                command_id: String::new(),
            };
            // If the stream has ended, reading it says why.
            commands.send(request).await.ok();
        };
        send(Command::Open(self.next_open())).await;
        let mut client =
            ConsumerServiceClient::new(channel).max_decoding_message_size(RECEIVE_BYTES as usize);
        let mut events = client
            .subscribe(ReceiverStream::new(requests))
            .await?
            .into_inner();
        let stop = self.stop.clone();
        let mut stdout = tokio::io::stdout();
        let mut is_open = false;
        let mut is_closing = false;
        loop {
            let response = tokio::select! {
                response = events.message() => response?,
                () = stop.cancelled(), if !is_closing => {
                    // A session that is still opening has nothing to commit, and reads no Close.
                    if !is_open {
                        return Ok(());
                    }
                    is_closing = true;
                    send(Command::Close(v1::Close {})).await;
                    continue;
                }
            };
            is_open = true;
            match response.map(|response| response.event) {
                None => return Ok(()),
                Some(Some(Event::Batch(batch))) => {
                    let text = self.printer.render(&batch);
                    let written = async {
                        if text.is_empty() {
                            return Ok(());
                        }
                        stdout.write_all(text.as_bytes()).await?;
                        stdout.flush().await
                    };
                    if let Err(error) = written.await {
                        self.output_error = Some(error);
                        // Without a request stream, the server commits what is acked and closes.
                        drop(commands);
                        while events.message().await?.is_some() {}
                        return Ok(());
                    }
                    let through = self.wrote(batch);
                    let ids = Vec::new();
                    send(Command::Ack(v1::Ack { ids, through })).await;
                }
                Some(Some(event)) => self.note(event),
                Some(None) => {}
            }
        }
    }

    /// Returns the batch's last id.
    fn wrote(&mut self, batch: v1::Batch) -> u64 {
        self.written += batch.records.len() as u64;
        let Some(last) = batch.records.last() else {
            return 0;
        };
        let partition = (batch.topic.clone(), batch.partition());
        if let Some(position) = self
            .positions
            .as_mut()
            .and_then(|positions| positions.get_mut(&partition))
        {
            position.offset = Some(last.offset() + 1);
            position.leader_epoch = batch.leader_epoch;
        }
        last.id
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Assigned(assigned) => {
                self.reconnect = Reconnect::new();
                let keyed = |offset: v1::PartitionOffset| {
                    ((offset.topic.clone(), offset.partition()), offset)
                };
                let positions = self.positions.get_or_insert_default();
                positions.extend(assigned.partitions.into_iter().map(keyed));
            }
            Event::TopicsMatched(matched) => {
                if let Some(positions) = &mut self.positions {
                    positions.retain(|(topic, _), _| !matched.removed.contains(topic));
                }
                if !matched.removed.is_empty() {
                    remark(&format!("no longer reading {}", matched.removed.join(", ")));
                }
                if !matched.added.is_empty() {
                    remark(&format!("reading {}", matched.added.join(", ")));
                } else if matched.removed.is_empty() {
                    remark("no topic matches yet");
                }
            }
            Event::Notice(v1::Notice { problem, .. }) | Event::Reply(v1::Reply { problem, .. }) => {
                remark_on(problem.as_slice())
            }
            _ => {}
        }
    }
}
