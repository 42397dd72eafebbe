//! The flags of `topicwire serve`.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};

use crate::{
    groups::{Rule, Sweeping},
    lag::Monitoring,
    model::{Filter, Problem, limits::MIB, parse_span},
};

/// A drain must end well within the five minutes that a group waits for a member.
const LONGEST_DRAIN: Duration = Duration::from_secs(240);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Kafka brokers to start from, separated by commas
    #[arg(long, env = "TOPICWIRE_BOOTSTRAP_SERVER", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:9092", value_parser = brokers)]
    pub bootstrap_server: String,

    /// Where to serve gRPC
    #[arg(long, env = "TOPICWIRE_LISTEN", value_name = "ADDRESS")]
    #[arg(default_value = "127.0.0.1:50051", value_parser = address)]
    pub listen: SocketAddr,

    /// Where to serve /metrics, /healthz and /readyz over HTTP
    #[arg(long, env = "TOPICWIRE_METRICS_LISTEN", value_name = "ADDRESS")]
    #[arg(default_value = "127.0.0.1:9464", value_parser = address)]
    pub metrics_listen: SocketAddr,

    /// Refuse sessions beyond this many
    #[arg(long, env = "TOPICWIRE_MAX_SESSIONS", value_name = "COUNT")]
    #[arg(default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_sessions: u32,

    /// The longest drain_timeout that a session may ask for. Shutdown takes at most 10s more
    #[arg(long, env = "TOPICWIRE_MAX_DRAIN_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "20s", value_parser = drain_timeout)]
    pub max_drain_timeout: Duration,

    /// Delete other applications' memberless groups that match PATTERN and have been idle this
    /// long, such as 'cfgs-broadcast-\d+=10m'; repeatable. In the variable, put one on each line
    #[arg(long, env = "TOPICWIRE_SWEEP", value_name = "PATTERN=IDLE", value_parser = rules)]
    sweep: Vec<Rules>,

    /// Only log what the --sweep rules would delete
    #[arg(long, env = "TOPICWIRE_SWEEP_DRY_RUN", value_parser = BoolishValueParser::new())]
    sweep_dry_run: bool,

    /// Where __consumer_offsets cannot be read, take offsets that stand still for idleness. A
    /// consumer that commits the same offsets without joining then loses its group
    #[arg(long, env = "TOPICWIRE_SWEEP_UNVERIFIED", value_parser = BoolishValueParser::new())]
    sweep_unverified: bool,

    /// How often to sample every group's lag. 0 turns the monitor off; GetLag still works
    #[arg(long, env = "TOPICWIRE_LAG_INTERVAL", value_name = "DURATION")]
    #[arg(default_value = "10s", value_parser = lag_interval)]
    lag_interval: Duration,

    /// Monitor only groups whose whole id matches this regular expression
    #[arg(
        long,
        env = "TOPICWIRE_LAG_GROUPS",
        value_name = "REGEX",
        default_value = "(?s).*"
    )]
    lag_groups: String,

    /// Do not monitor groups whose whole id matches this regular expression
    #[arg(long, env = "TOPICWIRE_LAG_EXCLUDE", value_name = "REGEX")]
    lag_exclude: Option<String>,

    /// How much to fetch for time lags at each sample. 0 reads no record
    #[arg(long, env = "TOPICWIRE_LAG_FETCH_BYTES", value_name = "BYTES", default_value_t = 32 * MIB)]
    lag_fetch_bytes: usize,

    /// Past this many series of topics and partitions, /metrics keeps only each group's totals
    #[arg(
        long,
        env = "TOPICWIRE_MAX_LAG_SERIES",
        value_name = "COUNT",
        default_value_t = 100_000
    )]
    pub max_lag_series: usize,

    /// The cluster_name label of the lag metrics
    #[arg(
        long,
        env = "TOPICWIRE_CLUSTER_NAME",
        value_name = "NAME",
        default_value = "default"
    )]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub cluster_name: String,

    /// A librdkafka setting; repeatable. In the variable, put one on each line
    #[arg(
        short = 'X',
        long,
        env = "TOPICWIRE_KAFKA_OPTION",
        value_name = "KEY=VALUE"
    )]
    #[arg(hide_env_values = true, value_parser = settings)]
    kafka_option: Vec<Settings>,

    /// What to log: a level, or a filter such as info,librdkafka=debug
    #[arg(
        long,
        env = "TOPICWIRE_LOG",
        value_name = "FILTER",
        default_value = "info"
    )]
    pub log: String,
}

#[derive(Clone, Debug)]
struct Settings(Vec<(String, String)>);

#[derive(Clone, Debug)]
struct Rules(Vec<Rule>);

impl Options {
    pub fn monitoring(&self) -> Result<Monitoring, Problem> {
        let exclude = self.lag_exclude.as_deref().unwrap_or_default();
        let filter = |flag, pattern, exclude| Filter::new(flag, [].into(), pattern, exclude, true);
        filter("--lag-exclude", ".", exclude)?;
        Ok(Monitoring {
            interval: Some(self.lag_interval).filter(|it| !it.is_zero()),
            groups: filter("--lag-groups", &self.lag_groups, exclude)?,
            fetch_bytes: self.lag_fetch_bytes,
        })
    }

    pub fn sweeping(&self) -> Sweeping {
        Sweeping {
            rules: self.sweep.iter().flat_map(|it| it.0.clone()).collect(),
            dry_run: self.sweep_dry_run,
            unverified: self.sweep_unverified,
        }
    }

    pub fn overrides(&self) -> Vec<(String, String)> {
        self.kafka_option
            .iter()
            .flat_map(|it| it.0.clone())
            .collect()
    }
}

fn settings(text: &str) -> Result<Settings, &'static str> {
    let pair = |line: &str| {
        let (key, value) = line.split_once('=').ok_or("expected KEY=VALUE")?;
        Ok((key.trim().to_owned(), value.trim().to_owned()))
    };
    lines(text)
        .map(pair)
        .collect::<Result<_, _>>()
        .map(Settings)
}

fn rules(text: &str) -> Result<Rules, String> {
    lines(text)
        .map(str::parse)
        .collect::<Result<_, _>>()
        .map(Rules)
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim().is_empty())
}

fn brokers(text: &str) -> Result<String, &'static str> {
    let brokers: Vec<_> = text
        .split(',')
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .collect();
    let has_port = |broker: &&str| {
        let parts = broker.rsplit_once(':');
        parts.is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    if brokers.is_empty() || !brokers.iter().all(has_port) {
        return Err("expected HOST:PORT, or several separated by commas");
    }
    Ok(brokers.join(","))
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text
        .to_socket_addrs()
        .map_err(|error| format!("expected HOST:PORT ({error})"));
    found?
        .next()
        .ok_or_else(|| "the host has no address".to_owned())
}

fn drain_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_span(text).ok();
    (timeout.filter(|&timeout| timeout <= LONGEST_DRAIN))
        .ok_or_else(|| format!("expected a duration such as 30s, of at most {LONGEST_DRAIN:?}"))
}

fn lag_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let interval = parse_span(text)
        .ok()
        .filter(|it| it.is_zero() || allowed.contains(it));
    interval.ok_or("expected 0, or a duration from 100ms to 1h")
}
