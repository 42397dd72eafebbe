//! The command line. Every subcommand but `serve` is a client of the API like any other.

mod access;
mod arguments;
mod check;
mod client;
mod connection;
mod consume;
mod dead_letters;
mod groups;
mod lag;
mod output;
mod pending;
mod position;
mod produce;
mod sessions;
mod token;
mod topics;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Args, CommandFactory, Parser, Subcommand};
use connection::{Credentials, Server};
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
    /// Check the server's settings, and which rights Kafka denies it
    Check(check::Options),
    /// Make a bearer token and store its hash, or list or revoke tokens
    Token(token::Options),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print records, and ack each once it is written out
    Consume(Call<consume::Options>),
    /// Send each line of standard input as a record
    Produce(Call<produce::Options>),
    /// List, describe, create or watch topics
    Topics(Call<Nested<topics::Command>>),
    /// Inspect and mend consumer groups
    Groups(Call<Nested<groups::Command>>),
    /// Print how far behind each group is, worst first
    Lag(Call<lag::Options>),
    /// Watch the groups' lag, live
    Top(Call<lag::top::Options>),
    /// List the sessions of every instance, or end one
    Sessions(Call<sessions::Options>),
    /// List a group's dead letters, or send them back to it
    DeadLetters(Call<Nested<dead_letters::Command>>),
    /// Print who the server takes you for, and your grants
    Whoami(Call<access::Whoami>),
    /// Ask whether you have a right. It exits with 3 if not
    CanI(Call<access::CanI>),
}

#[derive(Args)]
struct Call<T: Args> {
    #[command(flatten)]
    options: T,
    #[command(flatten)]
    credentials: Credentials,
}

#[derive(Args)]
struct Nested<T: Subcommand> {
    #[command(subcommand)]
    command: T,
}

/// Runs the `topicwire` binary with this process's arguments.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    crate::crypto::init();
    let outcome = tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(run(cli));
            // A read of standard input, or a Kafka handle that will not close, must not hold the
            // exit. Nor may a thread that still runs find the timers gone.
            std::mem::forget(runtime);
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
    let at = |credentials| Server {
        address: cli.server,
        credentials,
    };
    let outcome = match cli.command {
        Command::Serve(options) => server::serve(options, interruption()?).await,
        Command::Check(options) => return check::run(options).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "topicwire", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Token(options) => token::run(options),
        Command::Consume(call) => consume::run(&at(call.credentials), call.options).await,
        Command::Produce(call) => produce::run(&at(call.credentials), call.options).await,
        Command::Topics(call) => topics::run(&at(call.credentials), call.options.command).await,
        Command::Groups(call) => groups::run(&at(call.credentials), call.options.command).await,
        Command::Lag(call) => return lag::run(&at(call.credentials), call.options).await,
        Command::Top(call) => lag::top::run(&at(call.credentials), call.options).await,
        Command::Sessions(call) => sessions::run(&at(call.credentials), call.options).await,
        Command::DeadLetters(call) => {
            dead_letters::run(&at(call.credentials), call.options.command).await
        }
        Command::Whoami(call) => access::whoami(&at(call.credentials), call.options).await,
        Command::CanI(call) => return access::can_i(&at(call.credentials), call.options).await,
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
    (error.downcast_ref::<io::Error>())
        .is_some_and(|io_error| io_error.kind() == io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
