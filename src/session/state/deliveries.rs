//! Finds the deliveries that a command names.

use super::{
    index::{RecordKey, Sent},
    partitions::Partitions,
    run::Run,
};
use crate::model::limits;

/// The ids of a command that were no longer in flight.
pub type IgnoredIds = Vec<u64>;

/// Takes ids from the front of `ids`, for as long as they are of the run's records.
pub fn next_among(ids: &mut &[u64], run: &Run) -> Option<usize> {
    let place = run.place_of_id(*ids.first()?)?;
    ids.split_off_first().and(Some(place))
}

/// Gives each of the deliveries that is in flight a state of its own, and returns them by id.
pub fn in_flight_among(ids: &[u64], partitions: &mut Partitions) -> (Vec<Sent>, IgnoredIds) {
    let (mut sent, mut ignored) = (Vec::new(), Vec::new());
    for (at, &id) in ids.iter().enumerate() {
        if let Some(run) = partitions.run_of(id) {
            let mut rest = &ids[at..];
            partitions.separate(run, |run| next_among(&mut rest, run));
        }
        sent.extend(find_or_ignore(id, partitions, &mut ignored).map(|key| (id, key)));
    }
    sent.sort_unstable();
    sent.dedup();
    (sent, ignored)
}

/// For a delivery that is not part of a run.
pub fn find_or_ignore(
    id: u64,
    partitions: &mut Partitions,
    ignored: &mut IgnoredIds,
) -> Option<RecordKey> {
    let key = partitions.index.in_flight().get(&id).map(|sent| sent.key);
    if key.is_none() && ignored.len() < limits::IGNORED_IDS {
        partitions.abandoned_ids.remove(&id);
        ignored.push(id);
    }
    key
}
