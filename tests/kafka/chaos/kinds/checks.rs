//! What transactions and queues promise, as checks on what Java reads back.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use itertools::Itertools;

use crate::support::{is_one_in, order};

pub const QUEUE_DELIVERY_LIMIT: u32 = 5;

/// Every worker nacks these orders.
pub fn always_fails(number: usize) -> bool {
    is_one_in(2000, ("always", number))
}

/// What the queue's workers have seen.
#[derive(Default)]
pub struct Jobs {
    pub deliveries: usize,
    /// So far, of the kinds that can cost an instance its locks.
    pub server_faults: usize,
    acked: HashSet<usize>,
    /// Those that have only their last delivery left, each with `server_faults` at that time.
    at_limit: HashMap<usize, usize>,
}

impl Jobs {
    pub fn on_delivered(&mut self, number: usize, retries: u32, is_acked: bool) {
        self.deliveries += 1;
        self.acked.extend(is_acked.then_some(number));
        if retries + 2 >= QUEUE_DELIVERY_LIMIT {
            self.at_limit.insert(number, self.server_faults);
        }
    }
}

/// Orders are numbered from 0.
pub struct Evidence {
    pub inputs: usize,
    /// Whether an input was read with `one_per_key`.
    pub is_keyed: Box<dyn Fn(usize) -> bool>,
    pub outputs: Vec<usize>,
    pub dead_letters: Vec<usize>,
    pub job_count: usize,
    pub dead_jobs: Vec<usize>,
    pub jobs: Jobs,
}

impl Evidence {
    fn dropped_jobs(&self) -> impl Iterator<Item = usize> {
        let dead = HashSet::<&usize>::from_iter(&self.dead_jobs);
        (0..self.job_count).filter(move |job| !self.jobs.acked.contains(job) && !dead.contains(job))
    }
}

pub fn exactly_once(evidence: &Evidence) -> Vec<String> {
    let counts = (evidence.outputs.iter().chain(&evidence.dead_letters)).counts();
    let wrong = (0..evidence.inputs).filter_map(|number| {
        let count = counts.get(&number).copied().unwrap_or(0);
        (count != 1).then(|| format!("input {number} took effect {count} times"))
    });
    let healthy = (evidence.dead_letters.iter()).filter(|&&number| !always_fails(number));
    let mut last = HashMap::new();
    let overtaken = evidence.outputs.iter().filter(|&&number| {
        (evidence.is_keyed)(number) && last.insert(order(number).0, number) > Some(number)
    });
    wrong
        .chain(healthy.map(|number| format!("input {number} is a dead letter, and did not fail")))
        .chain(
            overtaken
                .map(|number| format!("the output of {number} follows a later one of its key")),
        )
        .collect()
}

/// For the outputs of inputs that may rightly be lost, with their topic or their log.
pub fn at_most_once(outputs: &[usize]) -> Vec<String> {
    (outputs.iter().duplicates())
        .map(|number| format!("input {number} took effect more than once"))
        .collect()
}

/// Only a fault that can cost the lock of a job's last delivery excuses its loss.
pub fn no_job_is_lost(evidence: &Evidence) -> Vec<String> {
    let Jobs {
        at_limit,
        server_faults,
        ..
    } = &evidence.jobs;
    let is_excused = |job: &usize| {
        at_limit
            .get(job)
            .is_some_and(|before| before < server_faults)
    };
    let lost = evidence.dropped_jobs().filter(|job| !is_excused(job));
    lost.map(|job| format!("job {job} is neither acked nor a dead letter"))
        .collect()
}

impl fmt::Display for Evidence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [outputs, dead, dead_jobs] =
            [&self.outputs, &self.dead_letters, &self.dead_jobs].map(Vec::len);
        writeln!(
            out,
            "Transactions: {} inputs, {outputs} outputs, {dead} dead letters",
            self.inputs
        )?;
        write!(
            out,
            "The queue: {} jobs, {} deliveries, {} acked, {dead_jobs} dead letters, {} dropped",
            self.job_count,
            self.jobs.deliveries,
            self.jobs.acked.len(),
            self.dropped_jobs().count()
        )
    }
}

fn good_history() -> Evidence {
    let (dead_letters, outputs): (Vec<_>, Vec<_>) =
        (0..10_000).partition(|&number| always_fails(number));
    assert!(!dead_letters.is_empty());
    let mut jobs = Jobs::default();
    jobs.on_delivered(0, 0, true);
    jobs.on_delivered(1, 0, false);
    Evidence {
        inputs: 10_000,
        is_keyed: Box::new(|_| true),
        outputs,
        dead_letters,
        job_count: 2,
        dead_jobs: vec![1],
        jobs,
    }
}

#[test]
fn a_bad_history_of_transactions_is_rejected() {
    assert_eq!(exactly_once(&good_history()), [""; 0]);
    type Spoil = fn(&mut Evidence);
    let spoil: [(Spoil, &str); _] = [
        (|seen| seen.outputs.push(9999), "9999 took effect 2 times"),
        (|seen| _ = seen.outputs.pop(), "9999 took effect 0 times"),
        (
            |seen| seen.dead_letters.push(seen.dead_letters[0]),
            "took effect 2 times",
        ),
        (
            |seen| seen.dead_letters.extend(seen.outputs.pop()),
            "did not fail",
        ),
        (|seen| seen.outputs.rotate_left(1), "follows a later one"),
    ];
    for (spoil, words) in spoil {
        let mut evidence = good_history();
        spoil(&mut evidence);
        let breaches = exactly_once(&evidence);
        assert!(
            breaches.len() == 1 && breaches[0].contains(words),
            "{words}: {breaches:?}"
        );
    }
}

#[test]
fn a_bad_history_of_the_scratch_topic_is_rejected() {
    assert_eq!(at_most_once(&[0, 4]), [""; 0]);
    assert_eq!(at_most_once(&[0, 4, 0]).len(), 1);
}

#[test]
fn a_bad_history_of_a_queue_is_rejected() {
    let mut evidence = good_history();
    assert_eq!(no_job_is_lost(&evidence), [""; 0]);
    evidence.dead_jobs.clear();
    evidence.jobs.server_faults += 1;
    assert_eq!(no_job_is_lost(&evidence).len(), 1, "it had deliveries left");
    evidence
        .jobs
        .on_delivered(1, QUEUE_DELIVERY_LIMIT - 2, false);
    assert_eq!(
        no_job_is_lost(&evidence).len(),
        1,
        "no fault came after that"
    );
    evidence.jobs.server_faults += 1;
    assert_eq!(no_job_is_lost(&evidence), [""; 0]);
}
