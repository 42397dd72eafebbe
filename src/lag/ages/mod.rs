//! Finds the first unread record at many places, within a budget, and remembers what it found.

mod fetch;

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use fetch::Fetcher;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use crate::{
    background,
    kafka::Settings,
    model::{Partition, TopicId, TopicName},
    sync::lock,
};

/// A topic that Kafka would not let us read is left alone this long.
const DENIED_PAUSE: Duration = Duration::from_secs(60);

/// An offset in one life of a partition. When retention passes a commit, its place moves too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub partition: Partition,
    pub topic_id: Option<TopicId>,
    pub offset: i64,
}

#[derive(Clone, Debug)]
pub struct Question {
    pub place: Place,
    pub stable_end: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// A record waits, with this timestamp if it has one.
    Record(Option<i64>),
    /// Only markers and aborted records lie before this offset.
    NoneBefore(i64),
}

#[derive(Default)]
struct Cache {
    /// With when each was last asked for. One that is asked for and not yet found is `None`.
    places: HashMap<Place, (Option<Answer>, Instant)>,
    denied: HashMap<TopicName, Instant>,
}

struct Job {
    /// The most urgent first.
    questions: Vec<Question>,
    /// Dropped when the job is over.
    done: oneshot::Sender<()>,
}

/// Its thread ends when it is dropped.
pub struct Ages {
    cache: Arc<Mutex<Cache>>,
    jobs: mpsc::Sender<Job>,
    /// How long an answer that nobody asks for is kept.
    memory: Duration,
}

impl Ages {
    pub fn start(settings: Settings, budget: usize, memory: Duration) -> io::Result<Self> {
        let cache = Arc::<Mutex<Cache>>::default();
        let (jobs, inbox) = mpsc::channel(16);
        let fetcher = Fetcher::new(settings, budget, cache.clone());
        background::spawn_thread("time-lag", || fetcher.run(inbox))?;
        Ok(Self {
            cache,
            jobs,
            memory,
        })
    }

    /// Fetches what is not known. Work that is unfinished at `deadline` goes on, for the next time.
    pub async fn look_up(&self, questions: Vec<Question>, deadline: Instant) {
        let questions = lock(&self.cache).open_among(questions, self.memory);
        let (done, is_done) = oneshot::channel();
        if !questions.is_empty() && self.jobs.try_send(Job { questions, done }).is_ok() {
            timeout_at(deadline, is_done).await.ok();
        }
    }

    pub fn answer(&self, question: &Question) -> Option<Answer> {
        lock(&self.cache).answer(question)
    }
}

impl Cache {
    fn answer(&self, question: &Question) -> Option<Answer> {
        if question.place.offset >= question.stable_end {
            return Some(Answer::NoneBefore(question.stable_end));
        }
        let answer = self.places.get(&question.place)?.0?;
        let is_outdated = matches!(answer, Answer::NoneBefore(end) if end < question.stable_end);
        (!is_outdated).then_some(answer)
    }

    /// Places that were asked for before come first: their groups stand still, so one answer lasts.
    /// Then the longest backlogs.
    fn open_among(&mut self, questions: Vec<Question>, memory: Duration) -> Vec<Question> {
        let now = Instant::now();
        self.denied.retain(|_, since| now - *since < DENIED_PAUSE);
        let (mut open, mut seen) = (Vec::new(), HashSet::new());
        for question in questions
            .into_iter()
            .filter(|it| it.place.offset < it.stable_end)
        {
            let is_answered = self.answer(&question).is_some();
            let entry = self
                .places
                .entry(question.place.clone())
                .or_insert((None, now));
            let is_new = std::mem::replace(&mut entry.1, now) == now;
            let is_denied = self.denied.contains_key(&question.place.partition.topic);
            if !is_answered && !is_denied && seen.insert(question.place.clone()) {
                open.push((is_new, question));
            }
        }
        self.places.retain(|_, (_, asked)| now - *asked <= memory);
        open.sort_by_key(|(is_new, it)| (*is_new, it.place.offset - it.stable_end));
        open.into_iter().map(|(_, question)| question).collect()
    }
}
