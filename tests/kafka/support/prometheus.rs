//! A real Prometheus that scrapes servers, with a file of rules.

use serde_json::{Value, json};

use super::{Process, Server, eventually, free_port, repository, server::get, tool};

pub const RULES: &str = "deploy/prometheus/alerts.yml";

pub struct Prometheus {
    address: String,
    _process: Process,
    _data: tempfile::TempDir,
}

impl Prometheus {
    pub async fn scraping(servers: &[&Server], rules: &str) -> Self {
        let data = tempfile::tempdir().unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let targets: Vec<_> = servers.iter().map(|server| &server.http_address).collect();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [repository().join(rules)],
            "scrape_configs": [{"job_name": "topicwire", "static_configs": [{"targets": targets}]}],
        });
        std::fs::write(data.path().join("prometheus.yml"), config.to_string()).unwrap();
        let flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ];
        let process = Process::start(tool("prometheus").args(flags).current_dir(data.path()));
        process.prints("ready to receive").await;
        Self {
            address,
            _process: process,
            _data: data,
        }
    }

    /// The labels of each series.
    pub async fn query(&self, query: &str) -> Vec<Value> {
        let series = self.ask(&["instant"], query).await;
        (series.into_iter().map(|mut series| series["metric"].take())).collect()
    }

    /// `how` is `instant`, or `range` with its flags.
    pub async fn ask(&self, how: &[&str], query: &str) -> Vec<Value> {
        let mut command = tool("promtool");
        let url = format!("http://{}", self.address);
        command
            .arg("query")
            .args(how)
            .args(["-o", "json", &url, query]);
        let (succeeded, answer) = Process::run(&mut command, b"").await;
        assert!(succeeded, "{query}: {}", answer.stderr());
        serde_json::from_str(&answer.stdout().concat()).unwrap()
    }

    /// With their labels and annotations.
    pub async fn alerts(&self) -> Vec<Value> {
        let response = get(&self.address, "/api/v1/alerts").await;
        let mut body: Value =
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        serde_json::from_value(body["data"]["alerts"].take()).unwrap()
    }

    pub async fn fires(&self, expected: Value) {
        let firing = async || {
            let alerts = self.query(r#"ALERTS{alertstate="firing"}"#).await;
            Value::from_iter(
                alerts
                    .iter()
                    .map(|alert| json!([alert["alertname"], alert["group"]])),
            ) == expected
        };
        eventually(&format!("{expected} fire"), firing).await;
    }
}
