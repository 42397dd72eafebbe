//! Child processes that end with the test, and whose output can be waited for.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU16, Ordering},
    },
    thread::JoinHandle,
};

use super::eventually;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A program that is on the path, or that `scripts/tools.sh` has fetched.
pub fn tool(name: &str) -> Command {
    let fetched = ["tools/bin", "prometheus/usr/bin", "nginx/usr/sbin"]
        .map(|folder| repository().join(".local").join(folder));
    let path = std::env::var_os("PATH").unwrap();
    let mut command = Command::new(name);
    command.env(
        "PATH",
        std::env::join_paths(std::env::split_paths(&path).chain(fetched)).unwrap(),
    );
    command
}

/// From below the range that the kernel hands out, so that nothing else takes it meanwhile.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(12_000..30_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

type Lines = Arc<Mutex<Vec<String>>>;

pub struct Process {
    child: Child,
    stdout: Lines,
    stderr: Lines,
    readers: Vec<JoinHandle<()>>,
    has_children: bool,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let piped = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = piped
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let stdout = Lines::default();
        let stderr = Lines::default();
        let readers = vec![
            collect(child.stdout.take().unwrap(), stdout.clone()),
            collect(child.stderr.take().unwrap(), stderr.clone()),
        ];
        Self {
            child,
            stdout,
            stderr,
            readers,
            has_children: false,
        }
    }

    /// For a script that stops its own children on SIGTERM. SIGKILL would leave them running.
    pub fn start_supervisor(command: &mut Command) -> Self {
        let mut process = Self::start(command);
        process.has_children = true;
        process
    }

    /// Runs it to its end, with this input.
    pub async fn run(command: &mut Command, input: &[u8]) -> (bool, Self) {
        let mut process = Self::start(command);
        // It may rightly end before it has read everything.
        process.child.stdin.take().unwrap().write_all(input).ok();
        (process.exit().await.success(), process)
    }

    /// Its standard output, and then its standard error.
    pub async fn output(command: &mut Command) -> Result<String, String> {
        let (succeeded, process) = Self::run(command, b"").await;
        let printed = format!("{}\n{}", process.stdout().join("\n"), process.stderr());
        if succeeded { Ok(printed) } else { Err(printed) }
    }

    pub fn write_line(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> Vec<String> {
        self.stdout.lock().unwrap().clone()
    }

    /// Its lines of JSON.
    pub fn objects(&self) -> Vec<serde_json::Value> {
        let lines = self.stdout();
        (lines.iter().map(|line| serde_json::from_str(line).unwrap())).collect()
    }

    pub fn line_count(&self) -> usize {
        self.stdout.lock().unwrap().len()
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().unwrap().join("\n")
    }

    pub async fn prints(&self, text: &str) {
        let printed =
            async || self.stderr().contains(text) || self.stdout().join("\n").contains(text);
        eventually(&format!("the process prints {text:?}"), printed).await;
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process ends", async || {
            self.child.try_wait().unwrap().is_some()
                && self.readers.iter().all(|reader| reader.is_finished())
        })
        .await;
        self.child.wait().unwrap()
    }

    pub fn peak_mebibytes(&self) -> u64 {
        self.kibibytes("VmHWM:") / 1024
    }

    /// Without the program's code, which is paged in as it first runs.
    pub fn heap_and_stack_bytes(&self) -> u64 {
        self.kibibytes("RssAnon:") * 1024
    }

    fn kibibytes(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse()
            .unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn threads_and_descriptors(&self) -> (usize, usize) {
        let count = |what| {
            std::fs::read_dir(format!("/proc/{}/{what}", self.id()))
                .unwrap()
                .count()
        };
        (count("task"), count("fd"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.has_children && self.is_running() {
            self.signal("TERM");
        } else {
            self.child.kill().ok();
        }
        self.child.wait().ok();
        if std::thread::panicking() {
            let lines = self.stderr.lock().unwrap();
            eprintln!(
                "--- process {}\n{}",
                self.id(),
                lines[lines.len().saturating_sub(60)..].join("\n")
            );
        }
    }
}

fn collect(pipe: impl Read + Send + 'static, lines: Lines) -> JoinHandle<()> {
    std::thread::spawn(move || {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            lines
                .lock()
                .unwrap()
                .push(String::from_utf8_lossy(&line).into_owned());
        }
    })
}
