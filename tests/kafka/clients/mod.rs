//! The conformance suite: every client library goes through the same scenarios.

mod credentials;
mod driver;
mod failures;
mod records;
mod restarts;

macro_rules! conformance {
    ($($module:ident::$scenario:ident,)*) => {
        conformance!(python Python $($module $scenario)*);
        conformance!(go Go $($module $scenario)*);
        conformance!(java Java $($module $scenario)*);
        conformance!(typescript TypeScript $($module $scenario)*);
    };
    ($name:ident $language:ident $($module:ident $scenario:ident)*) => {
        mod $name {
            $(
                #[tokio::test]
                async fn $scenario() {
                    super::$module::$scenario(crate::support::Language::$language).await;
                }
            )*
        }
    };
}

conformance! {
    restarts::rolling_restarts_lose_and_repeat_nothing,
    restarts::outputs_of_batches_come_once_though_a_worker_is_killed,
    restarts::a_filtered_broadcast_resumes,
    credentials::a_token_is_refreshed_over_tls,
    credentials::a_token_leaves_the_machine_without_tls_only_if_asked,
    credentials::a_client_certificate_names_the_caller,
    records::records_are_as_written_and_can_be_made_by_hand,
    records::a_batch_waits_for_its_size_or_its_time_and_a_batch_job_finishes,
    records::a_queues_long_job_is_extended_up_to_its_limit,
    failures::a_handler_is_cancelled_when_its_partition_moves,
    failures::mistakes_are_told,
}
