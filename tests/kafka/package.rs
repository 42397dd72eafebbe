//! What the crate needs and ships.

use crate::support::*;

#[tokio::test]
async fn the_client_needs_no_c_library_and_a_package_has_the_protos() {
    let cargo = async |words: &str| {
        let (succeeded, process) = Process::run(&mut bash(&format!("cargo {words}")), b"").await;
        assert!(succeeded);
        process.stdout().join("\n")
    };
    let needed = cargo("tree --locked --no-default-features -e normal,build --prefix none").await;
    assert!(
        needed.contains("tonic ") && !needed.contains("rdkafka") && !needed.contains("openssl")
    );
    assert!(
        cargo("package --list --allow-dirty")
            .await
            .contains("proto/topicwire/v1/consumer.proto")
    );
    let (_, completions) = Process::run(topicwire().args(["completions", "bash"]), b"").await;
    assert!(completions.stdout().concat().contains("--access-policy"));
}
