//! Times every gRPC call, from its request to the end of its response.

use std::time::Instant;

use axum::{body::Body, extract::Request, http::HeaderMap, middleware::Next, response::Response};
use http_body_util::BodyExt;

use crate::{grpc::known_method, telemetry};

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

/// Recorded when it is dropped. A call that ends without a status was cancelled.
struct Call {
    method: &'static str,
    code: &'static str,
    began: Instant,
}

impl Call {
    fn see(&mut self, headers: Option<&HeaderMap>) {
        let number =
            headers.and_then(|it| it.get("grpc-status")?.to_str().ok()?.parse::<usize>().ok());
        self.code = number.and_then(|it| CODES.get(it)).unwrap_or(&self.code);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let histogram = telemetry::CALLS.with_label_values(&[self.method, self.code]);
        histogram.observe(self.began.elapsed().as_secs_f64());
    }
}

pub async fn timed(request: Request, next: Next) -> Response {
    let mut call = Call {
        // Only known methods become labels, so that no caller can add series.
        method: known_method(request.uri().path()).unwrap_or("_OTHER"),
        code: "CANCELLED",
        began: Instant::now(),
    };
    let response = next.run(request).await;
    call.see(Some(response.headers()));
    response.map(|body| Body::new(body.inspect_frame(move |it| call.see(it.trailers_ref()))))
}
