//! Times and traces every gRPC call, from its request to the end of its response.

use axum::{body::Body, extract::Request, http::HeaderMap, middleware::Next, response::Response};
use http_body_util::BodyExt;
use opentelemetry_http::HeaderExtractor;
use prometheus::proto::MetricFamily;

use crate::{grpc::known_method, telemetry::spans::Call};

/// In the order of their numbers.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

fn note_status(call: &mut Call, headers: Option<&HeaderMap>) {
    let number = headers.and_then(|headers| headers.get("grpc-status")?.to_str().ok());
    let code = number.and_then(|number| CODES.get(number.parse::<usize>().ok()?));
    call.status = code.unwrap_or(&call.status);
}

pub async fn timed(mut request: Request, next: Next) -> Response {
    // Only known methods become labels, so that no caller can add series.
    let method = known_method(request.uri().path()).unwrap_or("_OTHER");
    let mut call = Call::begin(method, &HeaderExtractor(request.headers()));
    request.extensions_mut().insert(call.context.clone());
    let response = next.run(request).await;
    note_status(&mut call, Some(response.headers()));
    response.map(|body| {
        Body::new(body.inspect_frame(move |frame| note_status(&mut call, frame.trailers_ref())))
    })
}

/// OTLP's conventions ask for these two. They follow from the others, so `/metrics` has neither.
pub fn drop_implied_labels(family: &mut MetricFamily) {
    if family.name() == "rpc_server_call_duration_seconds" {
        for series in family.mut_metric() {
            let mut labels = series.take_label();
            labels.retain(|label| !matches!(label.name(), "rpc_system_name" | "error_type"));
            series.set_label(labels);
        }
    }
}
