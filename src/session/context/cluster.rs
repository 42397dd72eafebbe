//! Applies changes in the cluster's topics to a session's subscription, and tells its client.

use std::collections::HashSet;

use tokio::sync::watch;

use super::{SessionContext, summary::ReadTopic};
use crate::{
    session::{
        api::Notice,
        state::Actions,
        subscription::{Subscription, Update},
    },
    topics::View,
};

pub struct ClusterWatch {
    pub view: watch::Receiver<View>,
    /// The client has been told that Kafka is unavailable.
    in_outage: bool,
}

impl ClusterWatch {
    pub fn new(context: &SessionContext) -> Self {
        Self {
            view: context.services.watcher.follow(),
            in_outage: false,
        }
    }

    /// The result's event and notices have gone to `actions`.
    pub fn update(
        &mut self,
        context: &SessionContext,
        subscription: &mut Subscription,
        actions: &mut Actions,
    ) -> Update {
        let view = self.view.borrow_and_update().clone();
        let mut update = subscription.update(&view);
        if let Some(event) = update.topics_matched.take() {
            let sources = HashSet::<_>::from_iter(subscription.sources());
            let topics = subscription.topics().into_iter().map(|name| ReadTopic {
                is_source: sources.contains(&name),
                name,
            });
            context.summary.lock().topics = topics.collect();
            actions.send(event);
        }
        let was_in_outage = std::mem::replace(&mut self.in_outage, view.outage.is_some());
        let outage = view.outage.filter(|_| !was_in_outage).map(Notice::general);
        actions.notify_all(update.notices.drain(..).chain(outage));
        update
    }
}
