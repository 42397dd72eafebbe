//! A downstream is out, so that one record in ten fails three times and waits in a retry topic.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tokio::{sync::oneshot, task::JoinHandle};

use crate::{
    client::subscribe,
    figures::{figure, heading, verdict},
    support::*,
};

const ROUNDS: usize = 3;
const RECORDS: usize = 1_000_000;
const HEALTHY: usize = RECORDS / 10 * 9;
const BACKOFF_MS: [u64; 3] = [5000, 15_000, 30_000];
/// For each delivery, whether or not it fails. The whole window is worked on at once.
const WORK: Duration = Duration::from_millis(5);
const RESTART_INTERVAL: Duration = Duration::from_secs(4);

struct Worker {
    close: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Worker {
    async fn start(
        server: &Server,
        open: &v1::Open,
        work_log: &WorkLog,
        work: Duration,
        is_out: bool,
    ) -> Self {
        let (commands, events) = subscribe(server, open.clone()).await;
        let mut policy =
            work_log.worker(move |number, failures| is_out && number % 10 == 0 && failures < 3);
        let (close, closed) = oneshot::channel();
        let events = stream::unfold(events, async |mut events| {
            Some((events.message().await.ok()??.event?, events))
        });
        let work = move |event| async move {
            if !work.is_zero() {
                tokio::time::sleep(work).await;
            }
            event
        };
        let mut events = Box::pin(events.map(work).buffered(1000));
        let closer = commands.clone();
        let task = tokio::spawn(async move {
            let answer = async {
                while let Some(event) = events.next().await {
                    let Event::Batch(batch) = event else { continue };
                    for command in answers(&batch, &mut policy).unwrap() {
                        commands.send(request(command, "")).await.unwrap();
                    }
                }
            };
            let close = async {
                closed.await.unwrap();
                closer
                    .send(request(Command::Close(v1::Close {}), ""))
                    .await
                    .ok();
            };
            tokio::join!(answer, close);
        });
        Self { close, task }
    }

    async fn stop(self) {
        self.close.send(()).unwrap();
        self.task.await.unwrap();
    }
}

struct Outage<'a> {
    kafka: &'a Kafka,
    topic: String,
}

impl Outage<'_> {
    async fn open(&self) -> v1::Open {
        let retries = unique("retries");
        self.kafka.create(&retries, 3).await;
        let open = of_topic(&self.topic).in_group(&retries);
        open.with_backoff(&BACKOFF_MS).with_retry_topic(&retries)
    }

    /// Healthy records a second, and the server's peak memory at each quarter of them.
    async fn round(&self, work: Duration, is_out: bool) -> (f64, Vec<f64>) {
        let server = Server::start(self.kafka).await;
        let open = self.open().await;
        let work_log = WorkLog::of(&open);
        let worker = Worker::start(&server, &open, &work_log, work, is_out).await;
        work_log.reaches(1).await;
        let began = Instant::now();
        let mut peaks = Vec::new();
        for quarter in 1..=4 {
            work_log
                .reaches(if is_out { HEALTHY } else { RECORDS } * quarter / 4)
                .await;
            peaks.push(server.process.peak_mebibytes() as f64);
        }
        let rate = HEALTHY as f64 / began.elapsed().as_secs_f64();
        worker.stop().await;
        work_log.check();
        (rate, peaks)
    }

    /// Once the healthy records are done, the worker and the server are restarted in turn.
    async fn lateness(&self) {
        let mut server = Server::start(self.kafka).await;
        let open = self.open().await;
        let work_log = WorkLog::of(&open);
        let mut worker = Worker::start(&server, &open, &work_log, WORK, true).await;
        work_log.reaches(HEALTHY).await;
        let while_busy = work_log.lateness().len();
        let mut restarts = 0;
        while tokio::time::timeout(RESTART_INTERVAL, work_log.reaches(RECORDS))
            .await
            .is_err()
        {
            restarts += 1;
            if restarts % 2 == 0 {
                server.restart("TERM", async {}).await;
                server.ready().await;
            }
            worker.stop().await;
            worker = Worker::start(&server, &open, &work_log, WORK, true).await;
        }
        worker.stop().await;
        work_log.check();
        let seconds = Vec::from_iter(work_log.lateness().iter().map(Duration::as_secs_f64));
        let (busy, idle) = seconds.split_at(while_busy);
        heading("How late a retry is, s. None is early, repeated or miscounted");
        figure("while healthy records fill the window", busy.into());
        figure(
            &format!("afterwards, through {restarts} restarts"),
            idle.into(),
        );
        let latest = idle.iter().copied().fold(0.0, f64::max);
        verdict("the latest of those (2)", latest, |late| late <= 2.0);
    }
}

pub async fn run(kafka: &Kafka) {
    let topic = unique("bench");
    kafka.create(&topic, 6).await;
    kafka.write_orders(&topic, 0..RECORDS).await;
    let outage = Outage { kafka, topic };
    for work in [WORK, Duration::ZERO] {
        heading(&format!("Healthy records a second, with {work:?} of work"));
        let (mut up, mut out) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            up.push(outage.round(work, false).await);
            out.push(outage.round(work, true).await);
        }
        let [up, out] =
            [("baseline: no outage", up), ("100,000 records fail", out)].map(|(what, rounds)| {
                let rate = figure(what, rounds.iter().map(|round| round.0).collect());
                for quarter in 0..4 {
                    let what = format!("  peak MiB after {} quarters", quarter + 1);
                    figure(&what, rounds.iter().map(|round| round.1[quarter]).collect());
                }
                rate
            });
        verdict("of the baseline (0.8)", out / up, |ratio| ratio >= 0.8);
    }
    outage.lateness().await;
}
