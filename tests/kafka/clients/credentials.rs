//! Tokens and certificates.

use futures_util::future::join_all;
use strum::IntoEnumIterator;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

use super::{driver::Driver, service::Service};
use crate::{
    security::{
        guarded::{SecuredServer, grant},
        issuer::claims,
        pki::Folder,
    },
    support::*,
};

pub async fn a_token_is_refreshed_over_tls(language: Language) {
    let (kafka, _, topic) = stage(1).await;
    language.command("driver").await;
    let secured = SecuredServer::start(kafka, &grant("jwt:app", "consume produce", &topic)).await;
    let token = |seconds| {
        secured
            .files
            .write("token", secured.key.sign(&claims("app", seconds)) + "\n")
    };
    let tls = format!(
        "ca={} token_file={}",
        secured.files.path("ca.pem"),
        token(600)
    );
    let address = secured.server.address.replace("127.0.0.1", "localhost");
    let start = async |topic: &str, more: String| {
        Driver::start(language, &address, topic, &format!("{tls} {more}")).await
    };
    assert_eq!(
        start(&topic, "produce".into()).await.finish().await,
        ["0 1", &topic]
    );
    start("forbidden", format!("group={topic}"))
        .await
        .fails_with("failed with 7 [ACCESS_DENIED]")
        .await;

    token(15);
    let mut worker = start(&topic, format!("group={topic}")).await;
    // However long the worker takes to start, it finds a token that is about to expire.
    tokio::select! {
        _ = worker.handles(2) => {}
        () = async { loop { tokio::time::sleep(std::time::Duration::from_secs(5)).await; token(15); } } => {}
    }
    token(600);
    worker.process.prints("CREDENTIALS_EXPIRED").await;
    kafka.fill(&topic, [0], 1).await;
    worker.handles(3).await;
    worker.stop().await;
    assert_eq!(worker.column(3), [0, 1, 2]);

    token(-600);
    start(&topic, format!("group={topic}"))
        .await
        .fails_with("failed with 16 [")
        .await;
}

pub async fn a_token_leaves_the_machine_without_tls_only_if_asked(language: Language) {
    let (kafka, topic, files) = (Kafka::shared().await, unique("topic"), Folder::new());
    kafka.create(&topic, 1).await;
    let tokens = files.path("tokens.toml");
    let (_, minted) =
        Process::run(topicwire().args(["token", "app", "--add-to", &tokens]), b"").await;
    let token = files.write("token", &minted.stdout()[0]);
    let server = Server::with(
        kafka,
        &["--tokens", &tokens, "--allow-all", "--behind-tls-proxy"],
    )
    .await;
    let start = async |address: &str, more: &str| {
        Driver::start(
            language,
            address,
            &topic,
            &format!("token_file={token} {more}"),
        )
        .await
    };
    // It is on loopback, but the libraries count only 127.0.0.1 and ::1 as their own machine.
    let remote = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
    remote.set_nonblocking(true).unwrap();
    let address = remote.local_addr().unwrap().to_string();
    for call in ["produce", "group=any"] {
        let mut driver = start(&address, call).await;
        driver.fails_with("failed with 3 []").await;
        // The driver prints the error, and a consumer also logs it once.
        let times = if call == "produce" { 1 } else { 2 };
        assert_eq!(driver.logged("the token would travel without TLS"), times);
    }
    assert!(remote.accept().is_err(), "it has connected");

    let (remote, upstream) = (
        TcpListener::from_std(remote).unwrap(),
        server.address.clone(),
    );
    let _relay = AbortOnDropHandle::new(tokio::spawn(async move {
        let (mut client, _) = remote.accept().await.unwrap();
        let mut server = TcpStream::connect(upstream).await.unwrap();
        copy_bidirectional(&mut client, &mut server).await.ok();
    }));
    let asked = start(&address, "produce allow_plaintext_token")
        .await
        .finish()
        .await;
    assert_eq!(asked, ["0 1", &topic]);
    let local = start(&server.address, "produce").await.finish().await;
    assert_eq!(local, ["2 3", &topic]);
}

pub async fn a_client_certificate_names_the_caller(language: Language) {
    let (kafka, _, topic) = stage(1).await;
    kafka.fill(&topic, [0], 2).await;
    let secured = SecuredServer::start(kafka, &grant("cert:app", "consume", &topic)).await;
    let address = secured.server.address.replace("127.0.0.1", "localhost");
    let start = async |name: &str| {
        let (holder, files) = (secured.authority.issue(name), &secured.files);
        let arguments = format!(
            "group={topic} stop_at_end ca={} cert={} key={}",
            files.path("ca.pem"),
            files.write("client.pem", holder.pem()),
            files.write("client.key", holder.key_pem()),
        );
        Driver::start(language, &address, &topic, &arguments).await
    };
    start("other")
        .await
        .fails_with("failed with 7 [ACCESS_DENIED]")
        .await;
    assert_eq!(start("app").await.finish().await.len(), 2);
}

pub async fn a_client_certificate_is_renewed() {
    let (kafka, _, topic) = stage(1).await;
    let secured = SecuredServer::start(kafka, &grant("cert:app", "consume produce", &topic)).await;
    let address = secured.server.address.replace("127.0.0.1", "localhost");
    let renew = async |language: Language| {
        language.folder().await;
        let files = Folder::new();
        let issue = |files: &Folder, seconds| {
            let holder = secured.authority.issue_for("app", seconds);
            files.write("client.pem", holder.pem());
            files.write("client.key", holder.key_pem());
        };
        files.write("ca.pem", secured.authority.pem());
        issue(&files, 25);
        let arguments = format!("tls group={topic}{language}");
        let service = Service::with_files(language, &address, &topic, &arguments, files).await;
        service.has_status("ready=true").await;
        let before: u32 = service
            .ask(&format!("produce {topic}"))
            .await
            .parse()
            .unwrap();
        issue(&service.files, 600);
        service.ask("renew").await;
        service.process.prints("CREDENTIALS_EXPIRED").await;
        let after: u32 = service
            .ask(&format!("produce {topic}"))
            .await
            .parse()
            .unwrap();
        assert!(after > before);
        service.prints(&format!("handled 0 {after}")).await;
    };
    join_all(Language::iter().map(renew)).await;
}
