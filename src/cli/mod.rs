//! The command line. Every subcommand but `serve` is a client of the API like any other.

mod client;
mod consume;
mod groups;
mod lag;
mod output;
mod place;
mod produce;
mod records;
mod sessions;
mod subscription;
mod topics;

use std::{io, process::ExitCode};

use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::server;

/// A gRPC control plane for Kafka consumers
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    /// The topicwire server that a client command talks to
    #[arg(
        long,
        global = true,
        env = "TOPICWIRE_SERVER",
        value_name = "HOST:PORT"
    )]
    #[arg(default_value = "127.0.0.1:50051", display_order = 100)]
    server: String,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(server::Options),
    /// Print records, and ack each once it is written out
    Consume(consume::Options),
    /// Send each line of standard input as a record
    Produce(produce::Options),
    /// List or watch topics
    #[command(subcommand)]
    Topics(topics::Command),
    /// Inspect, delete and reset consumer groups
    #[command(subcommand)]
    Groups(groups::Command),
    /// Print how far behind each group is, worst first
    Lag(lag::Options),
    /// Watch the groups' lag, live
    Top(lag::top::Options),
    /// List the sessions of the replica that answers
    Sessions(sessions::Options),
}

/// Runs the `topicwire` binary with this process's arguments.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(cli));
            // A read of standard input, or a Kafka handle that will not close, must not hold the exit.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Err(error) if !is_broken_pipe(&error) => {
            format!("{error:#}").lines().for_each(output::remark);
            ExitCode::FAILURE
        }
        outcome => outcome.unwrap_or(ExitCode::SUCCESS),
    }
}

async fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    let server = &cli.server;
    let outcome = match cli.command {
        Command::Lag(options) => return lag::run(server, options).await,
        Command::Top(options) => lag::top::run(server, options).await,
        Command::Serve(options) => server::serve(options, interruption()?).await,
        Command::Consume(options) => consume::run(server, options).await,
        Command::Produce(options) => produce::run(server, options).await,
        Command::Topics(command) => topics::run(server, command).await,
        Command::Groups(command) => groups::run(server, command).await,
        Command::Sessions(options) => sessions::run(server, options).await,
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Completes on the next Ctrl-C or SIGTERM.
fn interruption() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// The reader of our output, such as `head`, has all that it wants.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<io::Error>()).is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
