//! How fast an instance's sessions are back when it has restarted, and how fast it connects to Kafka.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::{
    figures::{figure, heading, report, verdict},
    support::*,
};

const SESSIONS: usize = 1000;

/// Opens them all at once. Returns them once each has its partition, with the seconds that this
/// took and the most new connections to Kafka in one.
async fn open_all(
    server: &Server,
    proxy: &Proxy,
    opens: Vec<v1::Open>,
) -> (Vec<Session>, [f64; 2]) {
    let began = Instant::now();
    let opened = join_all(opens.into_iter().map(async |open| {
        let session = server.open(open).await;
        session.owns(1).await;
        session
    }));
    let mut counts = vec![proxy.accepted_count(); 10];
    let count = async {
        let mut ticks = tokio::time::interval(Duration::from_millis(100));
        loop {
            ticks.tick().await;
            counts.push(proxy.accepted_count());
        }
    };
    let sessions = tokio::select! {
        sessions = opened => sessions,
        () = count => unreachable!(),
    };
    let seconds = began.elapsed().as_secs_f64();
    counts.push(proxy.accepted_count());
    let most = counts.windows(11).map(|second| second[10] - second[0]);
    (sessions, [seconds, most.max().unwrap() as f64])
}

pub async fn run() {
    // Kafka's default holds the first join of an empty group for 3 s, and with it a connection.
    for delay in [0, 3000] {
        heading(&format!(
            "1,000 groups, with an initial delay of {delay} ms"
        ));
        measure(&format!("group.initial.rebalance.delay.ms={delay}")).await;
    }
}

async fn measure(setting: &str) {
    let (kafka, proxy) = Kafka::behind_proxy_with(&[setting]).await;
    kafka.create("orders", 1).await;
    let mut server = Server::serving(&["--bootstrap-server", &proxy.address]).await;
    server.ready().await;
    let opens = (0..SESSIONS).map(|_| of_topic("orders").in_group(&unique("group")));
    let opens = Vec::from_iter(opens.map(|open| open.taking_over(v1::Takeover::default())));
    let (mut sessions, [seconds, mut most]) = open_all(&server, &proxy, opens.clone()).await;
    figure("in new groups, s", vec![seconds]);
    for signal in ["TERM", "KILL"] {
        let mut times = Vec::new();
        for _ in 0..3 {
            join_all(sessions.iter().map(Session::commit)).await;
            server.restart(signal, async {}).await;
            server.ready().await;
            // After a shutdown that found no other instance, a client begins afresh.
            let again = opens
                .iter()
                .zip(&sessions)
                .map(|(open, last)| match signal {
                    "KILL" => (open.clone()).taking_over(last.history().takeover(&[], &[])),
                    _ => open.clone(),
                });
            let (reopened, [seconds, connections]) =
                open_all(&server, &proxy, again.collect()).await;
            (sessions, most) = (reopened, most.max(connections));
            times.push(Duration::from_secs_f64(seconds));
        }
        let time = report(&format!("after SIG{signal} and a new start"), times);
        verdict("seconds (5)", time.as_secs_f64(), |it| it <= 5.0);
    }
    figure("the most new connections in a second", vec![most]);
    verdict("of MSK's limit for IAM (1)", most / 100.0, |it| it <= 1.0);
}
