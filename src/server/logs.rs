//! The server's log, on standard error.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

use crate::{access::AUDIT, groups::offset_backup};

/// Below this level they would print credentials.
const SENSITIVE_TARGETS: [&str; 4] = ["h2=warn", "reqsign=off", "ureq=warn", "ureq_proto=warn"];
/// Below this level it reports its own set-up, in lines with no message.
const TALKATIVE_TARGET: &str = "opentelemetry";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object on each line
    Json,
}

pub fn start(filter: &str, format: LogFormat) -> anyhow::Result<()> {
    let quiet = (!filter.contains(TALKATIVE_TARGET)).then(|| format!("{TALKATIVE_TARGET}=warn"));
    let mut filter = EnvFilter::try_new(filter)?;
    let always = [offset_backup::TARGET, AUDIT].map(|target| format!("{target}=info"));
    for directive in always
        .iter()
        .map(String::as_str)
        .chain(SENSITIVE_TARGETS)
        .chain(quiet.as_deref())
    {
        filter = filter.add_directive(directive.parse()?);
    }
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr);
    match format {
        LogFormat::Text => logs
            .with_ansi(stderr().is_terminal())
            .with_target(false)
            .init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}
