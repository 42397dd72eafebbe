//! LagService.

mod view;
mod watch;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_stream::try_stream;
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};
pub(super) use view::View;
use watch::LagWatch;

use super::{
    auth::caller,
    deadline::deadline,
    fields,
    paging::Paging,
    streams::{RpcResult, Streamed, until, watch_response},
};
use crate::{
    api::v1::{self, lag_service_server::LagService, watch_lag_response::Event},
    lag::{GroupReport, Lag},
    model::{Filter, Problem, Reason},
};

/// For very many groups. A call ends much sooner if Kafka stops answering.
const GET_LAG_TIMEOUT: Duration = Duration::from_secs(120);
/// A page reads no more groups afresh than it is likely to hold.
const READ_PER_PAGE: usize = 4000;

pub struct LagApi {
    pub lag: Arc<Lag>,
    pub shutdown: CancellationToken,
}

#[tonic::async_trait]
impl LagService for LagApi {
    type WatchLagStream = Streamed<v1::WatchLagResponse>;

    async fn get_lag(&self, request: Request<v1::GetLagRequest>) -> RpcResult<v1::GetLagResponse> {
        let caller = caller(&request)?;
        let deadline = deadline(&request, GET_LAG_TIMEOUT);
        let request = request.into_inner();
        let paging = Paging::new(request.page_size, &request.page_token)?;
        let view = View::new(&caller, request.topics.as_ref(), request.totals_only)?;
        let filter = fields::visible_groups(&caller, request.groups.as_ref())?;
        let reading = self.reports(&filter, &paging, !request.offsets_only, deadline);
        let (reports, stopped_at) = until(&self.shutdown, reading).await??;
        let shown = reports
            .iter()
            .filter_map(|report| view.show(report, is_named(&filter, &report.id)));
        let (groups, mut next_page_token) = paging.cut(shown, |group| &group.group_id);
        if let Some(id) = stopped_at.filter(|_| next_page_token.is_empty()) {
            next_page_token = Paging::token_after(&id);
        }
        Ok(Response::new(v1::GetLagResponse {
            groups,
            next_page_token,
            offsets_log_problem: self.lag.offsets_log_problem().map(Into::into),
        }))
    }

    async fn watch_lag(
        &self,
        request: Request<v1::WatchLagRequest>,
    ) -> RpcResult<Self::WatchLagStream> {
        let caller = caller(&request)?;
        let mut watch = LagWatch::new(&caller, request.get_ref(), self.lag.clone())?;
        if self.lag.monitor_config.interval.is_none() {
            let message = "this instance runs with --lag-interval 0; GetLag still works";
            return Err(Reason::NotMonitored.because(message).into());
        }
        let mut samples = self.lag.follow();
        let shutdown = self.shutdown.clone();
        let stream = try_stream! {
            loop {
                samples.mark_unchanged();
                while let Some(event) = watch.next().await.filter(|_| !shutdown.is_cancelled()) {
                    yield v1::WatchLagResponse { event: Some(event) };
                }
                until(&shutdown, samples.changed()).await?.ok();
            }
        };
        let event = Some(Event::Heartbeat(v1::Heartbeat {}));
        watch_response(caller, stream, v1::WatchLagResponse { event })
    }
}

impl LagApi {
    /// The reports from the page's start on, sorted, and the last id if more were left unread.
    async fn reports(
        &self,
        filter: &Filter,
        paging: &Paging,
        with_times: bool,
        deadline: Instant,
    ) -> Result<(Vec<Arc<GroupReport>>, Option<String>), Problem> {
        let has_pattern = filter.has_pattern();
        if has_pattern && self.lag.monitor_config.interval.is_some() {
            // A fresh reading could show a group that the older first sample then leaves out.
            let mut samples = self.lag.follow();
            let first = samples.wait_for(|snapshot| snapshot.has_sample());
            drop(timeout_at(deadline, first).await);
        }
        let snapshot = self.lag.snapshot();
        let by_pattern = |id: &str| !is_named(filter, id) && filter.matches(id);
        let uses_sample = snapshot.sampled.is_some();
        let named = filter.names().iter();
        let mut ids: BTreeSet<_> = named.map(ToString::to_string).collect();
        let listing = match !ids.is_empty() || !uses_sample {
            true => Some(self.lag.listing(deadline).await),
            false => None,
        };
        match &listing {
            Some(Err(problem)) if has_pattern && !uses_sample => return Err(problem.clone()),
            // A list that silently lacked a broker's groups would pass a deploy gate.
            Some(Ok(listing)) if has_pattern && !uses_sample => {
                listing.gap().cloned().map_or(Ok(()), Err)?;
                let listed = listing.groups.iter().map(|group| &group.id);
                let wanted = listed
                    .filter(|id| by_pattern(id) && self.lag.monitor_config.groups.matches(id));
                ids.extend(wanted.cloned());
            }
            _ => {}
        }
        let mut ids: Vec<_> = ids.into_iter().filter(|id| paging.includes(id)).collect();
        let most = READ_PER_PAGE.min(paging.size());
        let stopped_at = (ids.len() > most).then(|| ids[most - 1].clone());
        ids.truncate(most);
        let fresh = match listing {
            Some(Ok(listing)) => self.lag.read_now(&listing, ids, with_times, deadline).await,
            Some(Err(problem)) => ids
                .into_iter()
                .map(|id| GroupReport::failed(id, problem.clone()))
                .collect(),
            None => Vec::new(),
        };
        let is_gone = |report: &GroupReport| {
            by_pattern(&report.id)
                && report
                    .outcome
                    .as_ref()
                    .is_err_and(|error| error.reason == Reason::GroupNotFound)
        };
        let fresh = fresh
            .into_iter()
            .filter(|report| !is_gone(report))
            .map(Arc::new);
        let sampled = snapshot.groups.values().filter(|group| {
            by_pattern(&group.id)
                && paging.includes(&group.id)
                && stopped_at.as_ref().is_none_or(|last| group.id <= *last)
        });
        let reports: Vec<_> = fresh
            .merge_by(sampled.cloned(), |a, b| a.id < b.id)
            .collect();
        match &snapshot.outage {
            Some(problem) if reports.is_empty() && uses_sample && has_pattern => {
                Err(problem.clone())
            }
            _ => Ok((reports, stopped_at)),
        }
    }
}

fn is_named(filter: &Filter, id: &str) -> bool {
    filter.names().contains(id)
}
