//! Lets callers with the same question share one call, as when thousands of sessions open at once.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use crate::sync::lock;

/// The last answer, and when its call began.
type Round<V> = tokio::sync::Mutex<Option<(Instant, V)>>;

pub struct Rounds<K, V>(Mutex<HashMap<K, Weak<Round<V>>>>);

impl<K, V> Default for Rounds<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone> Rounds<K, V> {
    /// The answer is from a call that began after this one did.
    pub async fn share(&self, question: K, call: impl Future<Output = V>) -> V {
        let (asked, round) = (Instant::now(), self.round_of(question));
        let mut last = round.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return answer.clone();
        }
        let began = Instant::now();
        last.insert((began, call.await)).1.clone()
    }

    fn round_of(&self, question: K) -> Arc<Round<V>> {
        let mut rounds = lock(&self.0);
        rounds
            .get(&question)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                if rounds.len() == rounds.capacity() {
                    rounds.retain(|_, it| it.strong_count() > 0);
                }
                let round = Arc::default();
                rounds.insert(question, Arc::downgrade(&round));
                round
            })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn those_who_ask_during_a_call_share_the_next_one() {
        let (rounds, calls) = (Rounds::default(), Cell::new(0));
        let call = async || {
            let number = calls.replace(calls.get() + 1);
            tokio::task::yield_now().await;
            number
        };
        let answers = join_all([(); 4].map(|()| rounds.share("ends", call()))).await;
        assert_eq!(answers, [0, 1, 1, 1]);
    }
}
