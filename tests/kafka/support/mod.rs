//! A real broker, Kafka's Java clients as witnesses, the server's binary, and a client of it.

mod broker;
mod go_worker;
mod groups;
mod history;
mod lag;
mod language;
mod nginx;
mod opens;
mod process;
mod prometheus;
mod proxy;
mod receipts;
mod registry;
mod server;
mod session;
mod shuffler;
mod traffic;
mod witness;
mod work_log;

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

pub use broker::{AUTHORIZER, Kafka, Node, bash};
pub use go_worker::GoWorker;
pub use groups::*;
pub use history::{History, RecordId};
pub use lag::*;
pub use language::{Language, build};
pub use nginx::Nginx;
pub use opens::*;
pub use process::{Process, free_port, repository, tool};
pub use prometheus::{Prometheus, RULES};
pub use proxy::{END_TXN, KafkaReply, LinkState, Proxy};
pub use registry::{MockRegistry, framed, python_witness, real_registry};
pub use server::{Server, get, topicwire};
#[allow(unused_imports, reason = "only the benchmarks use it")]
pub use session::answers;
pub use session::{Answer, Session, reason, request, with_bearer};
pub use shuffler::{Shuffler, ack_with, copy_of, order_number, plain_ack, shuffling};
pub use topicwire::api::v1::{self, subscribe_request::Command, subscribe_response::Event};
pub use traffic::{CODECS, is_one_in, order};
pub use witness::{NativeMember, base64, header, origin, text_record, unbase64};
pub use work_log::WorkLog;

/// Only a failing test ever waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// A name that no other test on the shared broker uses, or has as a prefix.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1000);
    format!("{stem}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub async fn comes_true(mut holds: impl AsyncFnMut() -> bool) -> bool {
    let waited = tokio::time::timeout(WAIT_TIMEOUT, async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    waited.await.is_ok()
}

pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    assert!(comes_true(holds).await, "gave up waiting until {what}");
}

/// The shared broker, a server of the test's own, and a new topic.
pub async fn stage(partitions: i32) -> (&'static Kafka, Server, String) {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, partitions).await;
    (kafka, Server::start(kafka).await, topic)
}
