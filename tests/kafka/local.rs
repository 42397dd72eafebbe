//! The script behind `make run`, and the README's commands.

use std::{net::TcpListener, process::Command};

use tempfile::TempDir;

use crate::support::{Process, free_port, repository, tool, topicwire};

const PORTS: [&str; 4] = [
    "KAFKA_PORT",
    "KAFKA_CONTROLLER_PORT",
    "GRPC_PORT",
    "HTTP_PORT",
];

fn run(ports: [u16; 4], data: &TempDir) -> Command {
    let mut command = Command::new(repository().join("deploy/local/run.sh"));
    command
        .envs(PORTS.into_iter().zip(ports.map(|port| port.to_string())))
        .env("KAFKA_DATA", data.path())
        .env("TOPICWIRE_BINARY", topicwire().get_program());
    command
}

#[tokio::test]
async fn the_readmes_commands_work_and_ctrl_c_stops_both() {
    let ports = PORTS.map(|_| free_port());
    let data = TempDir::new().unwrap();
    let mut script = Process::start_supervisor(&mut run(ports, &data));
    script.prints("consume --pattern").await;
    let readme = include_str!("../../README.md");
    let tour = readme
        .split("\n## ")
        .find(|open| open.starts_with("See a new topic"))
        .unwrap();
    let blocks = |kind: &str| {
        Vec::from_iter(
            tour.split("```")
                .filter_map(|section| section.strip_prefix(kind)),
        )
    };
    let [cli, grpcurl, write] = blocks("sh\n")[..] else {
        panic!("the README's tour has changed")
    };
    let server = format!("127.0.0.1:{}", ports[2]);
    let terminal = |commands: &str| {
        let commands = commands.replace("target/debug/topicwire", env!("CARGO_BIN_EXE_topicwire"));
        let mut shell = tool("bash");
        shell
            .args(["-ec", &commands.replace("127.0.0.1:50051", &server)])
            .current_dir(repository());
        Process::start(shell.env("TOPICWIRE_SERVER", &server))
    };
    let cli = terminal(&format!("exec 2>&1 {cli}"));
    let grpcurl = terminal(&format!("exec {grpcurl}"));
    cli.prints("matches no topic yet").await;
    grpcurl.prints("assigned").await;
    assert!(terminal(write).exit().await.success());
    for part in blocks("text\n")[0].trim().split("2026-03-01T12:00:00.000Z") {
        cli.prints(part).await;
    }
    grpcurl.prints("hello").await;

    script.signal("TERM");
    assert!(script.exit().await.success());
    for port in ports {
        TcpListener::bind(("127.0.0.1", port)).unwrap();
    }
}

#[tokio::test]
async fn a_busy_port_or_a_missing_tool_gets_a_line_that_says_what_to_do() {
    let ports = PORTS.map(|_| free_port());
    let data = TempDir::new().unwrap();
    let message = async |command: &mut Command| {
        let (succeeded, process) = Process::run(command, b"").await;
        assert!(!succeeded && process.stderr().lines().count() == 1);
        process.stderr()
    };
    let taken = TcpListener::bind(("127.0.0.1", ports[2])).unwrap();
    assert!(
        message(&mut run(ports, &data))
            .await
            .contains("set GRPC_PORT")
    );
    drop(taken);

    let bin = TempDir::new().unwrap();
    for (present, missing) in [
        ("bash dirname sed", "install a JDK"),
        ("java", "apt install maven"),
    ] {
        let link = format!("for tool in {present}; do ln -s \"$(command -v $tool)\" .; done");
        assert!(
            Command::new("sh")
                .args(["-c", &link])
                .current_dir(&bin)
                .status()
                .unwrap()
                .success()
        );
        let mut command = run(ports, &data);
        command
            .env("PATH", bin.path())
            .env("KAFKA_VERSION", "never-fetched");
        assert!(message(&mut command).await.contains(missing));
    }
}
