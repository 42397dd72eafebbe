//! The flags of `topicwire serve`.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};

use super::{fleet::FleetOptions, logs::LogFormat, metrics::host_name, security::Security};
use crate::{
    groups::{Rule, SweepConfig},
    kafka::{Sources, brokers},
    lag::MonitorConfig,
    model::{Filter, Problem, limits, limits::MIB, parse_duration},
};

/// Any less is more likely a size whose unit was left out.
const MIN_MEMORY_BUDGET: usize = 16 * MIB;

#[derive(clap::Args)]
pub struct Options {
    /// Kafka brokers to start from, separated by commas [default: those of --kafka-config, or
    /// 127.0.0.1:9092]
    #[arg(long, env = "TOPICWIRE_BOOTSTRAP_SERVER", value_name = "HOST:PORT", value_parser = brokers)]
    bootstrap_server: Option<String>,

    /// The client.properties of Kafka's Java tools, or a file of librdkafka's settings
    #[arg(long, env = "TOPICWIRE_KAFKA_CONFIG", value_name = "FILE")]
    kafka_config: Option<PathBuf>,

    /// A setting as in --kafka-config, which it overrides; repeatable. In the variable, put one on
    /// each line
    #[arg(
        short = 'X',
        long,
        env = "TOPICWIRE_KAFKA_OPTION",
        value_name = "KEY=VALUE"
    )]
    #[arg(hide_env_values = true)]
    kafka_option: Vec<String>,

    /// Open at most this many connections to a broker a second, and half as many more after an
    /// idle time. 0 is no limit
    #[arg(
        long,
        env = "TOPICWIRE_KAFKA_CONNECTION_RATE",
        value_name = "COUNT",
        default_value_t = 60
    )]
    pub kafka_connection_rate: u32,

    /// The schema registry for sessions that decode. Its TLS settings and credentials go in
    /// --kafka-config [default: schema.registry.url of that file]
    #[arg(long, env = "TOPICWIRE_SCHEMA_REGISTRY", value_name = "URL")]
    #[arg(hide_env_values = true)]
    schema_registry: Option<String>,

    /// How the transactional ids of sessions begin. Kafka's ACLs must grant Write on this prefix
    #[arg(long, env = "TOPICWIRE_TRANSACTIONAL_ID_PREFIX", value_name = "TEXT")]
    #[arg(default_value = "topicwire-")]
    pub transactional_id_prefix: String,

    /// Write nothing to Kafka: no commit, record, reset, deletion or sweep
    #[arg(long, env = "TOPICWIRE_READ_ONLY", value_parser = BoolishValueParser::new())]
    pub read_only: bool,

    /// Where to serve gRPC
    #[arg(long, env = "TOPICWIRE_LISTEN", value_name = "ADDRESS")]
    #[arg(default_value = "127.0.0.1:50051", value_parser = address)]
    pub listen: SocketAddr,

    /// Where to serve /metrics, /healthz and /readyz over HTTP
    #[arg(long, env = "TOPICWIRE_METRICS_LISTEN", value_name = "ADDRESS")]
    #[arg(default_value = "127.0.0.1:9464", value_parser = address)]
    pub metrics_listen: SocketAddr,

    /// A public DNS name under which /metrics is scraped; repeatable. With one, or on loopback,
    /// other such names are refused
    #[arg(long, env = "TOPICWIRE_METRICS_HOST", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    metrics_host: Vec<String>,

    /// Refuse sessions beyond this many
    #[arg(long, env = "TOPICWIRE_MAX_SESSIONS", value_name = "COUNT")]
    #[arg(default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_sessions: u32,

    /// The memory for records, requests and sessions, such as 512MiB. The process may take up to
    /// twice that [default: half of the cgroup's limit, or of the machine's memory]
    #[arg(long, env = "TOPICWIRE_MEMORY_BUDGET", value_name = "SIZE", value_parser = memory_budget)]
    pub memory_budget: Option<usize>,

    /// How far a groupless session may trail the shared reader before it needs a reader of its own
    #[arg(long, env = "TOPICWIRE_SHARED_BUFFER_BYTES", value_name = "BYTES", default_value_t = 64 * MIB)]
    pub shared_buffer_bytes: usize,

    /// The longest drain_timeout that a session may ask for. Shutdown takes at most 10s more
    #[arg(long, env = "TOPICWIRE_MAX_DRAIN_TIMEOUT", value_name = "DURATION")]
    #[arg(default_value = "20s", value_parser = drain_timeout)]
    pub max_drain_timeout: Duration,

    /// Delete other applications' memberless groups that match PATTERN and have been idle this
    /// long, such as 'cfgs-broadcast-\d+=10m'; repeatable. In the variable, put one on each line
    #[arg(long, env = "TOPICWIRE_SWEEP", value_name = "PATTERN=IDLE", value_parser = rules)]
    sweep: Vec<SweepRules>,

    /// Only log what the --sweep rules would delete
    #[arg(long, env = "TOPICWIRE_SWEEP_DRY_RUN", value_parser = BoolishValueParser::new())]
    sweep_dry_run: bool,

    /// Where __consumer_offsets cannot be read, count a group as idle if its offsets do not change.
    /// A consumer that commits the same offsets without joining then loses its group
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

    /// Owners, severities and tolerances of groups, in TOML; reloaded when it changes
    #[arg(long, env = "TOPICWIRE_LAG_POLICY", value_name = "FILE")]
    pub lag_policy: Option<PathBuf>,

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

    /// What to log: a level, or a filter such as info,librdkafka=debug
    #[arg(
        long,
        env = "TOPICWIRE_LOG",
        value_name = "FILTER",
        default_value = "info"
    )]
    pub log: String,

    #[arg(long, env = "TOPICWIRE_LOG_FORMAT", value_enum, default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub security: Security,

    #[command(flatten)]
    pub fleet: FleetOptions,
}

#[derive(Clone, Debug)]
struct SweepRules(Vec<Rule>);

impl Options {
    pub fn monitor_config(&self) -> Result<MonitorConfig, Problem> {
        let exclude = self.lag_exclude.as_deref().unwrap_or_default();
        let filter = |flag, pattern, exclude| Filter::new(flag, [].into(), pattern, exclude, true);
        filter("--lag-exclude", ".", exclude)?;
        Ok(MonitorConfig {
            interval: Some(self.lag_interval).filter(|interval| !interval.is_zero()),
            groups: filter("--lag-groups", &self.lag_groups, exclude)?,
            fetch_bytes: self.lag_fetch_bytes,
            policy: Default::default(),
        })
    }

    /// Unset if `/metrics` is served under any name.
    pub fn metrics_hosts(&self) -> Option<&[String]> {
        let is_loopback = self.metrics_listen.ip().to_canonical().is_loopback();
        (is_loopback || !self.metrics_host.is_empty()).then_some(&self.metrics_host)
    }

    pub fn sweep_config(&self) -> SweepConfig {
        SweepConfig {
            rules: self
                .sweep
                .iter()
                .flat_map(|rules| rules.0.clone())
                .collect(),
            dry_run: self.sweep_dry_run || self.read_only,
            read_only: self.read_only,
            unverified: self.sweep_unverified,
        }
    }

    pub fn kafka(&self) -> Sources {
        Sources {
            bootstrap: self.bootstrap_server.clone(),
            schema_registry: self.schema_registry.clone().filter(|url| !url.is_empty()),
            file: self.kafka_config.clone(),
            flags: self.kafka_option.clone(),
        }
    }
}

fn rules(text: &str) -> Result<SweepRules, String> {
    text.lines()
        .filter(|line| !line.trim().is_empty())
        .map(str::parse)
        .collect::<Result<_, _>>()
        .map(SweepRules)
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text
        .to_socket_addrs()
        .map_err(|error| format!("expected HOST:PORT ({error})"));
    found?
        .next()
        .ok_or_else(|| "the host has no address".to_owned())
}

fn memory_budget(text: &str) -> Result<usize, String> {
    let bytes = text.trim().parse::<ByteSize>().ok();
    (bytes.and_then(|size| usize::try_from(size.as_u64()).ok()))
        .filter(|&bytes| bytes >= MIN_MEMORY_BUDGET)
        .ok_or_else(|| {
            let least = MIN_MEMORY_BUDGET / MIB;
            format!("expected a size such as 512MiB or 2GB, of at least {least}MiB")
        })
}

fn drain_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_duration(text).ok();
    (timeout.filter(|&timeout| timeout <= limits::DRAIN_TIMEOUT)).ok_or_else(|| {
        format!(
            "expected a duration such as 30s, of at most {:?}",
            limits::DRAIN_TIMEOUT
        )
    })
}

fn lag_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let interval = parse_duration(text)
        .ok()
        .filter(|interval| interval.is_zero() || allowed.contains(interval));
    interval.ok_or("expected 0, or a duration from 100ms to 1h")
}
