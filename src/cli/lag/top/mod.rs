//! `topicwire top`: follows WatchLag, and the keyboard.

mod draw;
mod keys;
mod state;

use std::{io::IsTerminal, pin::pin, time::Duration};

use anyhow::ensure;
use keys::press;
use ratatui::{DefaultTerminal, crossterm::event};
use state::TopState;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tonic::Status;

use super::{Client, LagFilter, client};
use crate::{
    api::v1::{self, watch_lag_response::Event},
    cli::{
        client::{failure, is_retriable},
        connection::Server,
        interruption,
    },
};

const FRAME: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    scope: LagFilter,
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<()> {
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal; `topicwire lag` prints a table"
    );
    let (groups, topics) = options.scope.filters();
    let request = v1::WatchLagRequest {
        groups,
        topics,
        ..Default::default()
    };
    let (sender, news) = mpsc::channel(4096);
    let watch = follow(server, client(server).await?, request, sender);
    let mut terminal = ratatui::try_init()?;
    let outcome = tokio::select! {
        outcome = show(&mut terminal, news) => outcome,
        never = watch => never,
    };
    ratatui::restore();
    outcome
}

async fn follow<T>(
    server: &Server,
    mut lag: Client,
    request: v1::WatchLagRequest,
    news: mpsc::Sender<Result<Event, Status>>,
) -> T {
    loop {
        let watch = async {
            let mut stream = lag.watch_lag(request.clone()).await?.into_inner();
            while let Some(v1::WatchLagResponse { event }) = stream.message().await? {
                if let Some(event) = event {
                    news.send(Ok(event)).await.ok();
                }
            }
            Ok(Status::unavailable("the server ended the stream"))
        };
        let status = watch.await.unwrap_or_else(|status: Status| status);
        news.send(Err(status)).await.ok();
        sleep(Duration::from_secs(1)).await;
        // It reads the certificate's file again.
        lag = client(server).await.unwrap_or(lag);
    }
}

async fn show(
    terminal: &mut DefaultTerminal,
    mut news: mpsc::Receiver<Result<Event, Status>>,
) -> anyhow::Result<()> {
    let mut top = TopState::new(Instant::now());
    let mut stop = pin!(interruption()?);
    let mut is_dirty = true;
    loop {
        while let Ok(item) = news.try_recv() {
            match item {
                Ok(event) => top.on_event(event),
                Err(status) if is_retriable(&status) => top.lose_server(status.message()),
                Err(status) => return Err(failure(status)),
            }
            is_dirty = true;
        }
        while event::poll(Duration::ZERO)? {
            if event::read()?
                .as_key_press_event()
                .is_some_and(|key| !press(&mut top, key))
            {
                return Ok(());
            }
            is_dirty = true;
        }
        if top.tick(Instant::now()) | std::mem::take(&mut is_dirty) {
            terminal.draw(|frame| draw::draw(frame, &top))?;
        }
        tokio::select! {
            () = sleep(FRAME) => {}
            () = &mut stop => return Ok(()),
        }
    }
}
