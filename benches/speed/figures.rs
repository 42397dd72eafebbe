//! Prints the median and range of rounds.

use std::time::{Duration, Instant};

use crate::support::Process;

pub fn heading(title: &str) {
    println!(
        "\n{title:<62} {:>9} {:>9} {:>9}  rounds",
        "median", "least", "most"
    );
}

/// Returns the median.
pub fn figure(what: &str, mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let rounds = values.len();
    let [median, least, most] = [rounds / 2, 0, rounds - 1].map(|at| values[at]);
    println!("  {what:<60} {median:>9.3} {least:>9.3} {most:>9.3}  {rounds}");
    median
}

/// Returns the median.
pub fn report(what: &str, times: Vec<Duration>) -> Duration {
    let seconds = times.iter().map(Duration::as_secs_f64).collect();
    Duration::from_secs_f64(figure(&format!("{what}, s"), seconds))
}

pub fn verdict(what: &str, value: f64, is_met: impl Fn(f64) -> bool) {
    println!(
        "  => {what}: {value:.2}, {}",
        if is_met(value) { "met" } else { "MISSED" }
    );
}

pub fn cpu_time(process_id: u32) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let stat = std::fs::read_to_string(format!("/proc/{process_id}/stat")).unwrap();
    let user_and_system = stat.split(' ').skip(13).take(2);
    TICK * user_and_system
        .map(|ticks| ticks.parse::<u32>().unwrap())
        .sum()
}

/// The percentage of one core that the process takes over `span`.
pub async fn load(process: &Process, span: Duration) -> f64 {
    let before = cpu_time(process.id());
    let began = Instant::now();
    tokio::time::sleep(span).await;
    (cpu_time(process.id()) - before).div_duration_f64(began.elapsed()) * 100.0
}
