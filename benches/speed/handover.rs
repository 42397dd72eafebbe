//! From a member's end until another has its partition's first unacked record.

use std::time::{Duration, Instant};

use crate::{heading, report, support::*};

const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
enum Ending {
    InstanceKilled,
    ClientSilent,
    ClientGone,
    Close,
}

pub async fn run(kafka: &Kafka) {
    heading("A partition moves to another member");
    let survivor = Server::start(kafka).await;
    for (what, ending) in [
        ("after kill -9 of its instance", Ending::InstanceKilled),
        ("after its client falls silent", Ending::ClientSilent),
        ("after its client cancels", Ending::ClientGone),
        ("baseline: after Close", Ending::Close),
    ] {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            times.push(round(kafka, &survivor, ending).await);
        }
        report(what, times);
    }
}

async fn round(kafka: &Kafka, survivor: &Server, ending: Ending) -> Duration {
    let topic = unique("bench");
    let group = unique("group");
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 1).await;
    let open = of_topic(&topic).in_group(&group);
    let doomed = Server::start(kafka).await;
    let proxy = Proxy::to(&[&doomed.address]).await;
    let owner = Session::start(proxy.channel(), open.clone(), false);
    owner.receives(1).await;
    let heir = survivor.open(open).await;
    kafka.stabilizes_at(&group, &[1, 0]).await;
    assert_eq!(heir.history().records, []);

    let began = Instant::now();
    match ending {
        Ending::InstanceKilled => doomed.process.signal("KILL"),
        Ending::ClientSilent => proxy.freeze(),
        Ending::ClientGone => drop(owner),
        Ending::Close => {
            // In the other order, the record could be sent again, and the drain would wait for it.
            owner.send(Command::Close(v1::Close {}), "").await;
            let release = Command::Release(v1::Release { ids: vec![1] });
            owner.send(release, "").await;
        }
    }
    assert_eq!(heir.receives(1).await.offsets(), [0]);
    began.elapsed()
}
