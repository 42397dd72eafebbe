//! The program `service` in `tests/clients`, which takes commands for its consumer's handle.

use crate::{security::pki::Folder, support::*};

pub struct Service {
    pub process: Process,
    pub files: Folder,
}

impl Service {
    pub async fn start(language: Language, address: &str, pattern: &str, arguments: &str) -> Self {
        Self::with_files(language, address, pattern, arguments, Folder::new()).await
    }

    pub async fn with_files(
        language: Language,
        address: &str,
        pattern: &str,
        arguments: &str,
        files: Folder,
    ) -> Self {
        let all = format!(
            "address={address} pattern={pattern} files={} {arguments}",
            files.path("")
        );
        let mut command = language.command("service").await;
        let process = Process::start(command.args(super::driver::with_values(&all)));
        Self { process, files }
    }

    pub async fn ask(&self, command: &str) -> String {
        let asked = self.lines("= ").len();
        self.process.write_line(command);
        eventually(&format!("it answers {command}"), async || {
            self.lines("= ").len() > asked
        })
        .await;
        self.lines("= ").remove(asked)
    }

    /// Returns the whole status.
    pub async fn has_status(&self, words: &str) -> String {
        let mut status = String::new();
        let is_found = comes_true(async || {
            status = self.ask("status").await;
            status.contains(words)
        });
        assert!(is_found.await, "{words} is not in {status}");
        status
    }

    /// What follows `start` in each line that begins with it.
    pub fn lines(&self, start: &str) -> Vec<String> {
        let lines = self.process.stdout().into_iter();
        lines
            .filter_map(|line| Some(line.strip_prefix(start)?.to_owned()))
            .collect()
    }

    pub async fn prints(&self, line: &str) {
        self.prints_times(line, 1).await;
    }

    pub async fn prints_times(&self, line: &str, count: usize) {
        let has_printed = async || {
            self.process
                .stdout()
                .iter()
                .filter(|it| *it == line)
                .count()
                >= count
        };
        assert!(
            comes_true(has_printed).await,
            "{line} is not in {:#?}",
            self.process.stdout()
        );
    }

    pub async fn catches_up(&self) {
        let count = self.lines("caught up").len();
        self.ask("catch_up").await;
        self.prints_times("caught up", count + 1).await;
    }

    pub fn remove(&self, file: &str) {
        std::fs::remove_file(self.files.path(file)).unwrap();
    }

    /// The calls of the callbacks for partitions, in their order.
    pub fn callbacks(&self) -> Vec<String> {
        let is_callback = |line: &String| {
            ["assigned ", "revoked ", "lost "]
                .iter()
                .any(|it| line.starts_with(it))
        };
        self.process
            .stdout()
            .into_iter()
            .filter(is_callback)
            .collect()
    }
}
