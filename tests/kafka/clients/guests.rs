//! A library leaves the rest of its program as it would be without it.

use std::os::unix::process::ExitStatusExt;

use crate::support::*;

const SIGTERM: i32 = 15;

pub async fn sigterm_ends_a_program_as_it_would_without_the_library(language: Language) {
    let run = async |mode: &str| {
        let (kafka, server, topic) = stage(1).await;
        kafka.fill(&topic, [0], 1).await;
        let mut command = language.command("guest").await;
        let mut program = Process::start(command.args([&server.address, &topic, mode]));
        program.prints(&topic).await;
        program.signal("TERM");
        let status = program.exit().await;
        assert_eq!(kafka.offsets(&topic).await, [1]);
        assert!(kafka.has_no_members(&topic).await);
        (status.code(), status.signal(), program.stdout().remove(1))
    };
    let (background, owner) = tokio::join!(run("background"), run("owner"));
    assert_eq!(background, (None, Some(SIGTERM), "stopped".into()));
    assert_eq!(owner, (Some(0), None, "cleaned up".into()));
}

#[tokio::test]
async fn a_python_handler_may_fork_and_keeps_its_context_variables_to_itself() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 5).await;
    let addresses = format!("ipv4:127.0.0.1:{},{}", free_port(), server.address);
    let mut command = Language::Python.command("guest").await;
    let (has_succeeded, program) =
        Process::run(command.args([&addresses, &topic, "handlers"]), b"").await;
    assert_eq!((has_succeeded, &*program.stderr()), (true, ""));
    assert_eq!(program.stdout()[..10], ["nobody"; 10]);
    assert_eq!(
        program.stdout()[10..],
        ["0", "1", "2", "3", "4", "stops at 0"]
    );
}
