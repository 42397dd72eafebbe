//! Real brokers, started by the script that `make run` uses.

use std::process::Command;

use tempfile::TempDir;
use tokio::{net::TcpStream, sync::OnceCell};

use super::{Process, eventually, free_port, repository};

/// Becomes the broker. The shared one is never dropped, so a guard waits for the end of the input,
/// which comes when the tests' process ends in any way. It removes a broker that is still there.
const GUARDED: &str = r#"
    exec 3<&0
    { cat <&3; kill -9 $$ && sleep 1 && rm -rf "$KAFKA_DATA"; } >/dev/null 2>&1 &
    exec deploy/local/kafka.sh start "$@" 3<&-
"#;

pub struct Kafka {
    pub address: String,
    ports: (u16, u16),
    settings: Vec<String>,
    broker: Option<Process>,
    pub(super) witness_port: u16,
    _witness: Process,
    data: TempDir,
}

impl Kafka {
    /// For tests that leave the broker running.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Kafka> = OnceCell::const_new();
        let quick = [
            "log.cleaner.backoff.ms=200",
            "group.consumer.heartbeat.interval.ms=500",
            "group.consumer.min.heartbeat.interval.ms=500",
        ];
        SHARED.get_or_init(async || Self::start(&quick).await).await
    }

    pub async fn start(settings: &[&str]) -> Self {
        let mut kafka = Self::stopped(settings).await;
        kafka.resume().await;
        kafka
    }

    /// Has an address, where nothing listens until [`Kafka::resume`].
    pub async fn stopped(settings: &[&str]) -> Self {
        let ports = (free_port(), free_port());
        let address = format!("127.0.0.1:{}", ports.0);
        let data = TempDir::with_prefix_in("kafka-", env!("CARGO_TARGET_TMPDIR")).unwrap();
        let script = r#"
            set -e
            classes="$(deploy/local/kafka.sh libs)/*:$1"
            javac -proc:none -cp "$classes" -d "$1" tests/witness/*.java
            exec java -Xmx768m -XX:TieredStopAtLevel=1 -cp "$classes" \
                -Dorg.slf4j.simpleLogger.defaultLogLevel=error Witness "$2"
        "#;
        let witness = Process::start(bash(script).arg(data.path().join("witness")).arg(&address));
        eventually("the witness listens", async || !witness.stdout().is_empty()).await;
        let few = [
            "offsets.topic.num.partitions=4",
            "transaction.state.log.num.partitions=2",
        ];
        Self {
            address,
            ports,
            settings: few
                .iter()
                .chain(settings)
                .map(|it| it.to_string())
                .collect(),
            broker: None,
            witness_port: witness.stdout()[0].parse().unwrap(),
            _witness: witness,
            data,
        }
    }

    pub async fn resume(&mut self) {
        let mut command = bash(GUARDED);
        command
            .args(&self.settings)
            .env("KAFKA_PORT", self.ports.0.to_string())
            .env("KAFKA_CONTROLLER_PORT", self.ports.1.to_string())
            .env("KAFKA_DATA", self.data.path());
        let broker = self.broker.insert(Process::start(&mut command));
        eventually("Kafka listens", async || {
            TcpStream::connect(&self.address).await.is_ok()
        })
        .await;
        broker.prints("Kafka Server started").await;
    }

    pub async fn stop(&mut self, signal: &str) {
        let mut broker = self.broker.take().unwrap();
        broker.signal(signal);
        broker.exit().await;
    }
}

fn bash(script: &str) -> Command {
    let mut command = Command::new("bash");
    command
        .args(["-c", script, "bash"])
        .current_dir(repository());
    command
}
