//! A real nginx.

use std::fs;

use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Process, Server, eventually, free_port, repository, tool};

pub struct Nginx {
    pub address: String,
    _process: Process,
    _folder: TempDir,
}

impl Nginx {
    /// In front of two instances, with the settings in `deploy/nginx`.
    pub async fn start([first, second]: [&Server; 2]) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let site = fs::read_to_string(repository().join("deploy/nginx/topicwire.conf")).unwrap();
        let site = site
            .replace("topicwire-1:50051", &first.address)
            .replace("topicwire-2:50051", &second.address)
            .replace("127.0.0.1:50051", &address);
        Self::with_site(address, &site).await
    }

    /// The site must listen at `address`.
    pub async fn with_site(address: String, site: &str) -> Self {
        let folder = TempDir::with_prefix_in("nginx-", env!("CARGO_TARGET_TMPDIR")).unwrap();
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr warn; events {{}}
            http {{ access_log off; {temporary}\n{site} }}"
        );
        fs::write(folder.path().join("nginx.conf"), settings).unwrap();
        let mut command = tool("nginx");
        command
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(folder.path());
        let mut process = Process::start(&mut command);
        eventually("nginx listens", async || {
            assert!(process.is_running(), "nginx has ended");
            TcpStream::connect(&address).await.is_ok()
        })
        .await;
        Self {
            address,
            _process: process,
            _folder: folder,
        }
    }
}
