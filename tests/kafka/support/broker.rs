//! Real brokers, started by the script that `make run` uses.

mod gates;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use futures_util::future::join_all;
use gates::{Gates, Port};
use itertools::Itertools;
use tempfile::TempDir;
use tokio::{net::TcpStream, sync::OnceCell};

use super::{Process, Proxy, eventually, free_port, repository};

/// Becomes the broker. The shared one is never dropped, so a guard waits for the end of the input,
/// which comes when the tests' process ends in any way. It removes a broker that is still there.
const GUARDED: &str = r#"
    exec 3<&0
    { cat <&3; kill -9 $$ && sleep 1 && rm -rf "$KAFKA_DATA"; } >/dev/null 2>&1 &
    exec deploy/local/kafka.sh start "$@" 3<&-
"#;

pub const AUTHORIZER: [&str; 2] = [
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found=true",
];

pub struct Kafka {
    /// Of every node, separated by commas.
    pub address: String,
    /// Node 1 comes first.
    pub nodes: Vec<Node>,
    pub(super) witness_port: u16,
    gates: Gates,
    _witness: Process,
}

pub struct Node {
    ports: (u16, u16),
    /// Empty for the newest.
    version: &'static str,
    pub settings: Vec<String>,
    listeners: Vec<Listener>,
    /// What it advertises for the plain listener and for the controller, if they have gates.
    gates: Option<[String; 2]>,
    pub java_options: String,
    process: Option<Process>,
    data: TempDir,
}

/// Beside the plain one, which the witness and the other nodes use.
struct Listener {
    name: String,
    protocol: &'static str,
    address: String,
    advertised: String,
}

impl Kafka {
    /// For tests that leave the broker running.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Kafka> = OnceCell::const_new();
        let quick = [
            "log.cleaner.backoff.ms=200",
            "group.consumer.heartbeat.interval.ms=500",
            "group.consumer.min.heartbeat.interval.ms=500",
            "group.share.heartbeat.interval.ms=500",
            "group.share.min.heartbeat.interval.ms=500",
            "group.share.min.record.lock.duration.ms=1000",
            "group.streams.heartbeat.interval.ms=500",
            "group.streams.min.heartbeat.interval.ms=500",
        ];
        SHARED.get_or_init(async || Self::start(&quick).await).await
    }

    pub async fn start(settings: &[&str]) -> Self {
        Self::of_version("", settings).await
    }

    pub async fn of_version(version: &'static str, settings: &[&str]) -> Self {
        let mut kafka = Self::around(vec![Node::new(version, settings)]).await;
        kafka.resume().await;
        kafka
    }

    /// Has an address, where nothing listens until [`Kafka::resume`].
    pub async fn stopped(settings: &[&str]) -> Self {
        Self::around(vec![Node::new("", settings)]).await
    }

    /// Clients that begin at the proxy stay on it. It is a relay, so it can change replies.
    pub async fn behind_proxy() -> (Self, Proxy) {
        Self::behind_proxy_with(&[]).await
    }

    pub async fn behind_proxy_with(settings: &[&str]) -> (Self, Proxy) {
        let mut kafka = Self::stopped(settings).await;
        let address = format!("127.0.0.1:{}", free_port());
        let proxy = Proxy::relay(&address).await;
        kafka.nodes[0].listen("PROXIED", "PLAINTEXT", &address, &proxy.address);
        kafka.resume().await;
        (kafka, proxy)
    }

    /// Three nodes, of which any one may be unavailable.
    pub async fn cluster() -> Self {
        let mut kafka = Self::stopped_cluster(&[]).await;
        kafka.resume().await;
        kafka
    }

    pub async fn stopped_cluster(settings: &[&str]) -> Self {
        let replicated = [
            "offsets.topic.replication.factor=3",
            "default.replication.factor=3",
            "auto.leader.rebalance.enable=false",
        ];
        let mut nodes =
            Vec::from([(); 3].map(|()| Node::new("", &[&replicated, settings].concat())));
        let voters = (1..)
            .zip(&nodes)
            .map(|(id, node)| format!("{id}@127.0.0.1:{}", node.ports.1));
        let voters = format!(
            "controller.quorum.voters={}",
            Vec::from_iter(voters).join(",")
        );
        for (id, node) in (1..).zip(&mut nodes) {
            node.settings
                .extend([format!("node.id={id}"), voters.clone()]);
        }
        Self::around(nodes).await
    }

    /// Prepares a stopped cluster for [`Kafka::isolate`]. Each node needs a listener of its own too.
    pub async fn add_gates(&mut self) {
        let mut voters = Vec::new();
        for (id, node) in (1..).zip(&mut self.nodes) {
            let plain = self.gates.add(id, Port::Broker, node.ports.0).await;
            let controller = self.gates.add(id, Port::Controller, node.ports.1).await;
            voters.push(format!("{id}@{controller}"));
            node.gates = Some([plain, controller]);
        }
        for node in &mut self.nodes {
            let voters = format!("controller.quorum.voters={}", voters.join(","));
            node.settings.push(voters);
        }
    }

    /// Cuts the node with this id off from the controllers, its followers and the witness. It goes
    /// on answering on the listeners of [`Node::listen`].
    pub fn isolate(&self, node: Option<u32>) {
        self.gates.isolated.send_replace(node);
    }

    async fn around(nodes: Vec<Node>) -> Self {
        let address = Vec::from_iter(nodes.iter().map(Node::address)).join(",");
        let script = r#"
            exec java -Xmx768m -cp "$(deploy/local/kafka.sh libs)/*:$1" \
                -Dorg.slf4j.simpleLogger.defaultLogLevel=error Witness "$2"
        "#;
        let witness = Process::start(bash(script).arg(witness_classes().await).arg(&address));
        eventually("the witness listens", async || !witness.stdout().is_empty()).await;
        Self {
            address,
            nodes,
            witness_port: witness.stdout()[0].parse().unwrap(),
            gates: Gates::default(),
            _witness: witness,
        }
    }

    /// Starts every node that is not running.
    pub async fn resume(&mut self) {
        let stopped = self.nodes.iter_mut().filter(|node| node.process.is_none());
        join_all(stopped.map(Node::start)).await;
    }

    pub async fn stop(&mut self, signal: &str) {
        join_all(self.nodes.iter_mut().map(|node| node.stop(signal))).await;
    }

    /// The sum of an attribute of node 1's MBeans that match the pattern.
    pub async fn meter(&self, beans: &str, attribute: &str) -> u64 {
        let process = self.nodes[0].process.as_ref().unwrap().id();
        let request = serde_json::json!({"op": "meter", "process": process, "beans": beans, "attribute": attribute});
        self.ask(request).await.as_u64().unwrap()
    }

    /// The bytes of the topic that node 1 has sent to consumers.
    pub async fn bytes_out(&self, topic: &str) -> u64 {
        let beans = "kafka.server:type=BrokerTopicMetrics,name=BytesOutPerSec";
        self.meter(&format!("{beans},topic={topic}"), "Count").await
    }

    /// How many requests node 1 has had whose name matches the pattern.
    pub async fn requests(&self, name: &str) -> u64 {
        let beans = "kafka.network:type=RequestMetrics,name=RequestsPerSec";
        self.meter(&format!("{beans},request={name},*"), "Count")
            .await
    }

    /// The lines that Kafka's `kafka-consumer-groups` prints. Words are separated by spaces.
    pub async fn groups_tool(&self, words: &str) -> Vec<String> {
        let mut command = bash(r#"exec deploy/local/kafka.sh groups "$@""#);
        command
            .args(words.split(' '))
            .env("KAFKA_PORT", self.nodes[0].ports.0.to_string());
        let (succeeded, tool) = Process::run(&mut command, b"").await;
        assert!(succeeded, "{words}");
        tool.stdout()
    }
}

impl Node {
    fn new(version: &'static str, settings: &[&str]) -> Self {
        let few = [
            "offsets.topic.num.partitions=4",
            "transaction.state.log.num.partitions=2",
            "share.coordinator.state.topic.num.partitions=2",
        ];
        Self {
            ports: (free_port(), free_port()),
            version,
            settings: few
                .iter()
                .chain(settings)
                .map(|setting| setting.to_string())
                .collect(),
            listeners: Vec::new(),
            gates: None,
            // The witness reads its counters through a port that it opens on request.
            java_options:
                "-Djava.rmi.server.hostname=127.0.0.1 -Dcom.sun.management.jmxremote.host=127.0.0.1"
                    .into(),
            process: None,
            data: TempDir::with_prefix_in("kafka-", env!("CARGO_TARGET_TMPDIR")).unwrap(),
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports.0)
    }

    /// Takes effect at its next start.
    pub fn listen(&mut self, name: &str, protocol: &'static str, address: &str, advertised: &str) {
        self.listeners.push(Listener {
            name: name.into(),
            protocol,
            address: address.into(),
            advertised: advertised.into(),
        });
    }

    fn listener_settings(&self) -> Option<[String; 3]> {
        let list = |show: fn(&Listener) -> String| self.listeners.iter().map(show).join(",");
        let plain = self.address();
        let controller = self.ports.1;
        let bound = list(|listener| format!("{}://{}", listener.name, listener.address));
        let advertised = list(|listener| format!("{}://{}", listener.name, listener.advertised));
        let protocols = list(|listener| format!("{}:{}", listener.name, listener.protocol));
        let protocols = format!("PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{protocols}");
        let own = match &self.gates {
            Some([plain, controller]) => format!("PLAINTEXT://{plain},CONTROLLER://{controller}"),
            None => format!("PLAINTEXT://{plain}"),
        };
        (!self.listeners.is_empty()).then_some([
            format!("listeners=PLAINTEXT://{plain},CONTROLLER://127.0.0.1:{controller},{bound}"),
            format!("advertised.listeners={own},{advertised}"),
            format!("listener.security.protocol.map={protocols}"),
        ])
    }

    pub async fn start(&mut self) {
        let mut command = bash(GUARDED);
        command
            .args(&self.settings)
            .args(self.listener_settings().into_iter().flatten())
            .env("CLASSPATH", witness_classes().await)
            .env("JDK_JAVA_OPTIONS", &self.java_options)
            .env("KAFKA_VERSION", self.version)
            .env("KAFKA_PORT", self.ports.0.to_string())
            .env("KAFKA_CONTROLLER_PORT", self.ports.1.to_string())
            .env("KAFKA_DATA", self.data.path());
        let address = self.address();
        let process = self.process.insert(Process::start(&mut command));
        eventually("Kafka listens", async || {
            assert!(process.is_running(), "Kafka has ended");
            TcpStream::connect(&address).await.is_ok()
        })
        .await;
        let is_old = self.version.starts_with("2.");
        process
            .prints(if is_old {
                "[KafkaServer id=1] started"
            } else {
                "Kafka Server started"
            })
            .await;
    }

    /// What it has logged since its last start.
    pub fn log(&self) -> String {
        self.process.as_ref().unwrap().stderr()
    }

    /// The file of partition 0's first segment.
    pub fn segment(&self, topic: &str) -> PathBuf {
        (self.data.path()).join(format!("logs/{topic}-0/{:020}.log", 0))
    }

    /// Makes it read that segment afresh at its next start.
    pub fn remove_indexes(&self, topic: &str) {
        for extension in ["index", "timeindex"] {
            std::fs::remove_file(self.segment(topic).with_extension(extension)).unwrap();
        }
    }

    pub fn signal(&self, signal: &str) {
        self.process.as_ref().unwrap().signal(signal);
    }

    pub async fn stop(&mut self, signal: &str) {
        let mut process = self.process.take().unwrap();
        process.signal(signal);
        process.exit().await;
    }
}

async fn witness_classes() -> &'static Path {
    static CLASSES: OnceCell<PathBuf> = OnceCell::const_new();
    let compile = async || {
        let classes = Path::new(env!("CARGO_TARGET_TMPDIR")).join("witness");
        let script = r#"
            javac -encoding UTF-8 -proc:none -cp "$(deploy/local/kafka.sh libs)/*" -d "$1" tests/witness/*.java
        "#;
        let (succeeded, _javac) = Process::run(bash(script).arg(&classes), b"").await;
        assert!(succeeded);
        classes
    };
    CLASSES.get_or_init(compile).await
}

pub fn bash(script: &str) -> Command {
    let mut command = Command::new("bash");
    command
        .args(["-c", script, "bash"])
        .current_dir(repository());
    // Tests start many short-lived JVMs at once. The benchmark's keep their optimizing compiler.
    if cfg!(debug_assertions) {
        command.env(
            "JAVA_TOOL_OPTIONS",
            "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        );
    }
    command
}
