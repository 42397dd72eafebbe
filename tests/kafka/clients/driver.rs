//! One of the programs in `tests/clients`.

use itertools::Itertools;

use crate::support::*;

/// Arguments are separated by spaces. One without a value is a switch.
pub fn with_values(arguments: &str) -> impl Iterator<Item = String> {
    let with_value = |word: &str| format!("{word}{}", if word.contains('=') { "" } else { "=1" });
    arguments.split_whitespace().map(with_value)
}

pub struct Driver {
    pub process: Process,
    language: Language,
}

impl Driver {
    pub async fn start(language: Language, address: &str, topic: &str, arguments: &str) -> Self {
        let all = format!("address={address} topic={topic} {arguments}");
        let mut command = language.command("driver").await;
        let process = Process::start(command.args(with_values(&all)));
        Self { process, language }
    }

    /// One field of each line.
    pub fn column(&self, index: usize) -> Vec<usize> {
        let lines = self.process.stdout();
        (lines
            .iter()
            .map(|line| line.split(' ').nth(index).unwrap().parse().unwrap()))
        .collect()
    }

    pub fn orders(&self) -> Vec<usize> {
        self.column(0)
    }

    pub fn sorted_orders(&self) -> Vec<usize> {
        self.orders().into_iter().sorted().collect()
    }

    pub async fn handles(&self, count: usize) {
        eventually(&format!("{count} are handled"), async || {
            self.process.line_count() >= count
        })
        .await;
    }

    pub fn logged(&self, text: &str) -> usize {
        self.process.stderr().matches(text).count()
    }

    pub async fn stop(&mut self) {
        self.process.signal("TERM");
        assert_eq!(
            self.process.exit().await.code(),
            Some(self.language.clean_exit_code())
        );
    }

    /// SIGKILL can cut a write to the log file short, so the driver is frozen first.
    pub async fn kill(&mut self) {
        self.process.signal("STOP");
        eventually("every thread has stopped", async || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
            let mut states =
                threads.flat_map(|it| std::fs::read_to_string(it?.path().join("stat")));
            states.all(|state| state.contains(") T "))
        })
        .await;
        self.process.signal("KILL");
        self.process.exit().await;
    }

    /// Waits until it ends by itself, and returns its lines.
    pub async fn finish(&mut self) -> Vec<String> {
        assert!(self.process.exit().await.success());
        self.process.stdout()
    }

    pub async fn fails_with(&mut self, words: &str) {
        assert_eq!(self.process.exit().await.code(), Some(1));
        assert!(self.logged(words) > 0, "{words}");
    }
}
