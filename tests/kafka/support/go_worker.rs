//! The worker in `tests/go`: grpc-go, with one Ack for each record.

use std::process::Command;

use tokio::sync::OnceCell;

use super::{Process, build, eventually, order, repository};

pub struct GoWorker(pub Process);

impl GoWorker {
    /// It reads `topic` in the group of the same name. Flags are separated by spaces.
    pub async fn start(server: &str, topic: &str, flags: &str) -> Self {
        static BUILT: OnceCell<String> = OnceCell::const_new();
        BUILT
            .get_or_init(|| build("make --silent -C tests/go".into()))
            .await;
        let mut command = Command::new(repository().join("tests/go/worker"));
        command
            .args(["-server", server, "-topic", topic])
            .args(flags.split_whitespace());
        Self(Process::start(&mut command))
    }

    pub async fn works(&self, count: usize) {
        let what = format!("the Go worker has acked {count} records");
        eventually(&what, async || self.0.line_count() >= count).await;
    }

    /// How often it has logged this text.
    pub fn logged(&self, text: &str) -> usize {
        self.0.stderr().matches(text).count()
    }

    /// Closes its sessions, and returns the numbers of the orders that it acked, sorted.
    pub async fn stop(&mut self) -> Vec<usize> {
        self.0.signal("TERM");
        assert!(self.0.exit().await.success());
        let check = |line: &String| {
            let [number, key, value] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("not an order: {line}");
            };
            let number = number.parse().unwrap();
            assert_eq!((key.into(), value.into()), order(number));
            number
        };
        let mut numbers = Vec::from_iter(self.0.stdout().iter().map(check));
        numbers.sort_unstable();
        numbers
    }
}
