//! The real binary, on ports of its own.

use std::process::Command;

use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Status, Streaming, transport::Channel};

use super::{
    Kafka, Process, Session, bash, eventually, free_port, request,
    v1::{
        self, consumer_service_client::ConsumerServiceClient,
        operator_service_client::OperatorServiceClient,
        producer_service_client::ProducerServiceClient, topic_service_client::TopicServiceClient,
    },
};

/// `TOPICWIRE_BINARY` names another build, to see a test fail on it.
fn binary() -> String {
    std::env::var("TOPICWIRE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_topicwire").into())
}

pub fn topicwire() -> Command {
    command_for(&binary())
}

fn command_for(binary: &str) -> Command {
    let mut command = Command::new(binary);
    command.env_clear();
    command
}

pub struct Server {
    pub address: String,
    pub http_address: String,
    pub process: Process,
    command: Command,
}

impl Server {
    pub async fn start(kafka: &Kafka) -> Self {
        Self::with(kafka, &[]).await
    }

    pub async fn with(kafka: &Kafka, flags: &[&str]) -> Self {
        Self::of_binary(&binary(), kafka, flags).await
    }

    /// Does not wait for Kafka.
    pub async fn listening(kafka: &Kafka, flags: &[&str]) -> Self {
        Self::launch_on(&binary(), kafka, flags).await
    }

    pub async fn behind(relay: &super::Proxy) -> Self {
        let flags = ["--bootstrap-server", &relay.address, "--lag-interval", "0"];
        let server = Self::serving(&flags).await;
        server.ready().await;
        server
    }

    pub async fn serving(flags: &[&str]) -> Self {
        Self::serving_in(&[], flags).await
    }

    pub async fn serving_in(variables: &[(&str, &str)], flags: &[&str]) -> Self {
        let mut command = topicwire();
        command.envs(variables.iter().copied());
        Self::launch(command, flags).await
    }

    pub async fn of_binary(binary: &str, kafka: &Kafka, flags: &[&str]) -> Self {
        let server = Self::launch_on(binary, kafka, flags).await;
        server.ready().await;
        server
    }

    /// After these shell commands.
    pub async fn under(limits: &str, flags: &[&str]) -> Self {
        let mut command = bash(&format!(r#"{limits} && exec "$@""#));
        command.env_clear().arg(topicwire().get_program());
        Self::launch(command, flags).await
    }

    async fn launch_on(binary: &str, kafka: &Kafka, flags: &[&str]) -> Self {
        let flags = [&["--bootstrap-server", &kafka.address], flags].concat();
        Self::launch(command_for(binary), &flags).await
    }

    /// Two instances, which are each other's peers and their own. Each gets its own flags.
    pub async fn fleet(flags: [&[&str]; 2]) -> [Self; 2] {
        let [one, other] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let peers = format!("--peer={one},{other}");
        let start = async |address, flags: &[&str]| {
            let server = Self::launch_at(address, topicwire(), &[flags, &[&peers]].concat()).await;
            server.ready().await;
            server
        };
        tokio::join!(start(one, flags[0]), start(other, flags[1])).into()
    }

    async fn launch(command: Command, flags: &[&str]) -> Self {
        Self::launch_at(format!("127.0.0.1:{}", free_port()), command, flags).await
    }

    async fn launch_at(address: String, mut command: Command, flags: &[&str]) -> Self {
        let http_address = format!("127.0.0.1:{}", free_port());
        command
            .args(["serve", "--listen", &address])
            .env("TOPICWIRE_METRICS_LISTEN", &http_address)
            .env("TOKIO_WORKER_THREADS", "2")
            .envs(std::env::var("TOPICWIRE_LOG").map(|filter| ("TOPICWIRE_LOG", filter)))
            .args(flags);
        let process = Process::start(&mut command);
        process.prints("listening").await;
        Self {
            address,
            http_address,
            process,
            command,
        }
    }

    pub async fn ready(&self) {
        eventually("the server is ready", async || {
            self.probe("/readyz").await == 200
        })
        .await;
    }

    /// Stops it with this signal, and calls `meanwhile` before it starts on the same ports. Returns
    /// the process that has ended.
    pub async fn restart(&mut self, signal: &str, meanwhile: impl Future<Output = ()>) -> Process {
        self.process.signal(signal);
        self.process.exit().await;
        meanwhile.await;
        let ended = std::mem::replace(&mut self.process, Process::start(&mut self.command));
        self.process.prints("listening").await;
        ended
    }

    pub async fn probe(&self, path: &str) -> u16 {
        self.get(path)
            .await
            .split(' ')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }

    pub async fn metrics(&self) -> String {
        self.get("/metrics")
            .await
            .split_once("\r\n\r\n")
            .unwrap()
            .1
            .into()
    }

    /// The value of one series, which is named with its labels.
    pub async fn metric(&self, series: &str) -> u64 {
        let page = self.metrics().await;
        page.lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
            .unwrap()
    }

    /// How many partitions have gone to a groupless session's own reader, and how many to the
    /// shared one.
    pub async fn handovers(&self) -> (u64, u64) {
        let to = async |reader| {
            self.metric(&format!("topicwire_handovers_total{{to=\"{reader}\"}}"))
                .await
        };
        (to("own").await, to("shared").await)
    }

    async fn get(&self, path: &str) -> String {
        get(&self.http_address, path).await
    }

    /// A connection of its own.
    pub fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.address))
            .unwrap()
            .connect_lazy()
    }

    /// A session that acks only when told to, once it is ready.
    pub async fn open(&self, open: v1::Open) -> Session {
        Session::start(self.channel(), open, false).ready().await
    }

    /// A session that acks each batch as it arrives, once it is ready.
    pub async fn worker(&self, open: v1::Open) -> Session {
        Session::start(self.channel(), open, true).ready().await
    }

    /// Sends Open and then `commands`, and reads nothing.
    pub async fn never_reading(
        &self,
        open: v1::Open,
        commands: impl IntoIterator<Item = v1::SubscribeRequest, IntoIter: Send + 'static>,
    ) -> Streaming<v1::SubscribeResponse> {
        let open = request(super::Command::Open(open), "");
        let requests = stream::iter([open].into_iter().chain(commands)).chain(stream::pending());
        let mut client = ConsumerServiceClient::new(self.channel());
        client.subscribe(requests).await.unwrap().into_inner()
    }

    /// Waits until this many sessions have sent records.
    pub async fn delivers_to(&self, count: usize) {
        let has_begun = |session: &&v1::Session| session.delivered_records > 0;
        eventually(&format!("{count} sessions have delivered"), async || {
            self.sessions().await.iter().filter(has_begun).count() == count
        })
        .await;
    }

    /// How a session that cannot go on ends.
    pub async fn refusal(&self, open: v1::Open) -> Status {
        Session::start(self.channel(), open, false)
            .end()
            .await
            .unwrap_err()
    }

    pub async fn sessions(&self) -> Vec<v1::Session> {
        let mut client = ConsumerServiceClient::new(self.channel());
        let request = v1::ListSessionsRequest::default();
        client
            .list_sessions(request)
            .await
            .unwrap()
            .into_inner()
            .sessions
    }

    pub async fn has_no_sessions(&self) {
        eventually("its sessions have ended", async || {
            self.sessions().await.is_empty()
        })
        .await;
    }

    pub fn operator(&self) -> OperatorServiceClient<Channel> {
        OperatorServiceClient::new(self.channel())
    }

    /// What a client command prints, on standard output and then on standard error. It is an error
    /// if the command fails.
    pub async fn run(&self, words: &str) -> Result<String, String> {
        Process::output(&mut self.cli(words)).await
    }

    pub fn topics(&self) -> TopicServiceClient<Channel> {
        TopicServiceClient::new(self.channel())
    }

    pub async fn produce(
        &self,
        topic: &str,
        records: Vec<v1::NewRecord>,
    ) -> Result<Vec<v1::produce_response::Result>, Status> {
        let request = v1::ProduceRequest {
            encode: None,
            topic: topic.into(),
            records,
        };
        let response = ProducerServiceClient::new(self.channel())
            .produce(request)
            .await?;
        Ok(response.into_inner().results)
    }

    /// A client command that is aimed at this server. Words are separated by spaces.
    pub fn cli(&self, words: &str) -> Command {
        let mut command = topicwire();
        let (words, after) = words.split_at(words.find(" -- ").unwrap_or(words.len()));
        command
            .args(words.split(' '))
            .args(["--server", &self.address])
            .args(after.split_whitespace());
        command
    }
}

/// The whole response.
pub async fn get(address: &str, path: &str) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response
}
