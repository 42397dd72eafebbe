//! Three brokers, two instances and thirteen clients under faults. `make chaos` runs it for longer.
//!
//! A seed fixes the order of the faults, though not the timing of the processes.

mod bad_histories;
mod breaker;
mod causes;
mod checks;
mod client;
mod cluster;
mod commits;
mod cut_off;
mod data_faults;
mod evidence;
mod faults;
mod injection;
mod journal;
pub mod kinds;
mod limits;
mod movers;
mod operator;
mod order;
mod outages;
mod plan;
mod repeats;
mod replies;
mod report;
mod run;
mod session;
mod traffic;
mod unclean;

use std::time::Duration;

use cluster::TestCluster;
use plan::Plan;
use report::Report;
use run::{Run, log_file};

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number"))
    };
    std::env::var(name).map_or(default, parse)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_promise_holds_under_faults() {
    let first = setting("CHAOS_SEED", 1);
    let count = setting("CHAOS_SEEDS", 1);
    let duration = Duration::from_secs(setting("CHAOS_SECONDS", 10));
    let cluster = TestCluster::start().await;
    let mut total = Report::default();
    let mut failed = Vec::new();
    for seed in first..first + count {
        let plan = Plan::of(seed);
        println!("\nSeed {seed}: {plan:?}");
        let journal = Run::start(&cluster, seed).await.live(seed, duration).await;
        let mut report = Report::default();
        report.add(&journal);
        total.add(&journal);
        println!("{report}");
        for (promise, check) in checks::CHECKS {
            let breaches = check(&journal);
            if !breaches.is_empty() {
                let count = breaches.len();
                let some = &breaches[..breaches.len().min(8)];
                println!("BROKEN, {count} times: {promise}: {some:#?}");
                println!("The instances' logs are in {}", log_file(seed).display());
                let path = log_file(seed).with_extension("journal");
                std::fs::write(&path, report::outline(&journal)).unwrap();
                println!("What each client saw is in {}", path.display());
                failed.push((seed, promise));
            }
        }
        for fault in faults::required(plan).filter(|fault| !report.faults.contains_key(fault)) {
            println!("{fault:?} never took effect");
            failed.push((seed, "each required fault takes effect"));
        }
        if plan.has_partition_order && report.taken_back == 0 {
            failed.push((seed, "records are taken back"));
        }
        if plan.has_breaker && report.excused_failures == 0 {
            failed.push((seed, "probes fail"));
        }
        if report.records < 5000 || report.faults.len() < 5 {
            failed.push((seed, "enough happened to tell"));
        }
    }
    if count > 1 {
        println!("\nAll {count} seeds\n{total}");
    }
    assert_eq!(failed, []);
}
