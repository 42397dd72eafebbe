//! The conformance suite: every client library goes through the same scenarios.

mod bad_records;
mod callbacks;
mod calls;
mod credentials;
mod damage;
pub mod driver;
mod failures;
mod guests;
mod handle;
mod order;
mod outages;
mod records;
mod restarts;
mod results;
mod rig;
mod service;
mod slow_calls;
mod takeover;

/// A scenario whose fault only some languages can have is listed with those.
macro_rules! conformance {
    ($($module:ident::$scenario:ident,)*) => {
        conformance!(python Python $($module $scenario)*
            results a_wrong_return_value_stops_the_worker_at_once
            guests sigterm_ends_a_program_as_it_would_without_the_library
            slow_calls a_record_that_finds_no_thread_loses_no_attempt
        );
        conformance!(go Go $($module $scenario)*);
        conformance!(java Java $($module $scenario)*);
        conformance!(typescript TypeScript $($module $scenario)*
            results a_wrong_return_value_stops_the_worker_at_once
            guests sigterm_ends_a_program_as_it_would_without_the_library
        );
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
    handle::the_handle_tells_the_truth_and_obeys,
    handle::a_groupless_consumer_resumes_and_its_calls_have_spans,
    handle::a_consumer_that_gives_up_says_so,
    callbacks::a_partition_waits_for_its_callbacks,
    callbacks::a_takeover_keeps_partitions_and_a_lapse_loses_them,
    calls::one_client_outlives_its_servers,
    restarts::rolling_restarts_lose_and_repeat_nothing,
    restarts::outputs_of_batches_come_once_though_a_worker_is_killed,
    restarts::a_filtered_broadcast_resumes,
    takeover::a_handler_runs_on_while_instances_stop_and_die,
    takeover::a_frozen_instance_is_left_and_does_not_take_the_place_back,
    takeover::a_worker_finds_its_way_past_a_frozen_instance_and_a_dead_one,
    takeover::a_stop_goes_on_when_its_instance_dies,
    takeover::a_worker_that_is_cut_off_lets_go_before_its_key_moves,
    takeover::a_named_worker_restarts_in_place_and_cannot_run_twice,
    credentials::a_token_is_refreshed_over_tls,
    credentials::a_token_leaves_the_machine_without_tls_only_if_asked,
    credentials::a_client_certificate_names_the_caller,
    records::records_are_as_written_and_can_be_made_by_hand,
    records::a_decoded_record_is_forwarded_with_every_digit,
    records::a_batch_waits_for_its_size_or_its_time_and_a_batch_job_finishes,
    records::a_queues_long_job_is_extended_up_to_its_limit,
    failures::a_handler_is_cancelled_when_its_partition_moves,
    damage::a_damaged_batch_is_an_error_and_reaches_no_handler,
    failures::mistakes_are_told,
    order::order_holds_through_failures_and_restarts,
    order::a_failure_holds_back_its_key_and_ordered_batches_do_not_wait,
    slow_calls::a_retry_overtakes_the_surplus_of_a_worker_that_has_slowed_down,
    slow_calls::quick_calls_are_acked_with_their_outputs_while_the_next_one_hangs,
    outages::an_outage_is_not_a_bad_record,
    bad_records::bad_records_are_not_an_outage,
    results::odd_failures_and_large_records_do_not_end_a_worker,
}

/// These run all the languages at once.
mod together {
    #[tokio::test]
    async fn a_client_certificate_is_renewed() {
        super::credentials::a_client_certificate_is_renewed().await;
    }

    #[tokio::test]
    async fn a_call_that_hangs_is_named_and_a_busy_one_starves_nothing() {
        super::slow_calls::a_call_that_hangs_is_named_and_a_busy_one_starves_nothing().await;
    }

    #[tokio::test]
    async fn a_failed_last_commit_is_an_error() {
        super::failures::a_failed_last_commit_is_an_error().await;
    }
}
