//! Runs one of the `speed` programs of tests/clients, and reads what it has measured.

use std::process::Command;

use crate::{figures::figure, support::*};

pub struct Job<'a> {
    pub mode: &'a str,
    pub address: &'a str,
    pub topic: &'a str,
    pub count: usize,
}

pub struct Timing {
    /// Thousands of records a second.
    pub rate: f64,
    /// The worker's microseconds of CPU time for each.
    pub cpu: f64,
}

impl Job<'_> {
    pub async fn by(&self, language: Language) -> Timing {
        let command = language.command("speed").await;
        self.time(command, &unique("group")).await.0
    }

    /// benches/speed/java/Baselines.java, which takes the same arguments.
    pub async fn by_java_baseline(&self) -> Timing {
        let script = r#"
            jars=$PWD/target/baselines
            [[ -d $jars ]] || mvn -q -B -f benches/speed/java dependency:copy-dependencies -DoutputDirectory="$jars" >&2
            echo "$(deploy/local/kafka.sh libs)/*" "$jars/*" "$(tests/clients/install.sh java)/target/classes"
        "#;
        let paths = build(script.into()).await;
        let [newest, parallel, meter] = paths.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{paths}");
        };
        // Parallel Consumer comes with the Kafka client that it was built for.
        let first = if self.mode == "parallel" {
            parallel
        } else {
            newest
        };
        let mut command = tool("java");
        command.args(["-cp", &format!("{first}:{parallel}:{meter}")]);
        command.arg(repository().join("benches/speed/java/Baselines.java"));
        self.time(command, &unique("group")).await.0
    }

    /// The process may go on until it is dropped.
    pub async fn time(&self, mut command: Command, group: &str) -> (Timing, Process) {
        command.args([self.mode, self.address, self.topic, group]);
        let mut process = Process::start(command.arg(self.count.to_string()));
        eventually("the worker has handled every record", async || {
            process.line_count() == 2
                || !process.is_running() && process.exit().await.code().is_some()
        })
        .await;
        let lines = process.stdout();
        assert_eq!(lines.len(), 2, "{}", process.stderr());
        let [seconds, cpu] = [0, 1].map(|line| lines[line].parse::<f64>().unwrap());
        let timing = Timing {
            rate: self.count as f64 / seconds / 1e3,
            cpu: cpu * 1e6 / self.count as f64,
        };
        (timing, process)
    }
}

/// Returns the medians.
pub fn figures(what: &str, rounds: Vec<Timing>) -> Timing {
    let (rates, cpu) = rounds.into_iter().map(|it| (it.rate, it.cpu)).unzip();
    Timing {
        rate: figure(what, rates),
        cpu: figure("  the worker's CPU time a record, µs", cpu),
    }
}
