//! Sets up `/metrics` and OTLP, from the standard `OTEL_*` variables.

use std::{ffi::OsString, time::Duration};

use bytes::Bytes;
use itertools::Itertools;
use opentelemetry::{
    global,
    metrics::{Meter, MeterProvider},
    trace::TracerProvider,
};
use opentelemetry_http::{HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    metrics::{Instrument, SdkMeterProvider, Stream},
    propagation::TraceContextPropagator,
    trace::SdkTracerProvider,
};
use prometheus::Registry;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::{instruments, spans::TRACER};
use crate::{
    files::{ConfigErrors, Files},
    web,
};

/// A collector that is down must not hold up the exit.
const LAST_EXPORT: Duration = Duration::from_secs(1);

enum Transport {
    Grpc(Box<ClientTlsConfig>),
    Http(ureq::Agent),
}

/// What the variables ask for.
pub struct Otlp {
    traces: Option<Transport>,
    metrics: Option<Transport>,
}

pub struct Telemetry {
    pub registry: Registry,
    traces: Option<SdkTracerProvider>,
    metrics: SdkMeterProvider,
    /// For gauges that `/metrics` writes by itself.
    gauges: Option<SdkMeterProvider>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

impl Otlp {
    /// A signal is on if it has an endpoint, or if its exporter is `otlp`.
    pub fn from_variables() -> Result<Self, ConfigErrors> {
        let signal = |signal: &str| {
            let setting = |name| {
                variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
                    .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
            };
            let is_on = match variable(&format!("OTEL_{signal}_EXPORTER")).as_deref() {
                _ if variable("OTEL_SDK_DISABLED").as_deref() == Some("true") => false,
                None => setting("ENDPOINT").is_some(),
                Some("otlp") => true,
                Some("none" | "prometheus") => false,
                Some(_) => return Err(format!("OTEL_{signal}_EXPORTER: expected otlp or none")),
            };
            match setting("PROTOCOL").as_deref() {
                _ if !is_on => Ok(None),
                None | Some("http/protobuf") => Tls::read(signal)?.for_http().map(Some),
                Some("grpc") => Ok(Some(Tls::read(signal)?.for_grpc())),
                Some(_) => Err(format!(
                    "OTEL_EXPORTER_OTLP_PROTOCOL, for {signal}: expected grpc or http/protobuf"
                )),
            }
        };
        match (signal("TRACES"), signal("METRICS")) {
            (Ok(traces), Ok(metrics)) => Ok(Self { traces, metrics }),
            (traces, metrics) => Err(traces
                .err()
                .into_iter()
                .chain(metrics.err())
                .dedup()
                .collect()),
        }
    }
}

/// Each in PEM.
struct Tls {
    authorities: Option<String>,
    /// A chain and its key.
    identity: Option<(String, String)>,
}

impl Tls {
    fn read(signal: &str) -> Result<Self, String> {
        let file = |name: &str| {
            let names = [format!("{signal}_{name}"), name.into()]
                .map(|name| format!("OTEL_EXPORTER_OTLP_{name}"));
            let path = |name: String| {
                Some((
                    std::env::var_os(&name).filter(|path| !path.is_empty())?,
                    name,
                ))
            };
            let read = |(path, name): (OsString, String)| match Files::default().text(path.as_ref())
            {
                Ok(text) if text.contains("-----BEGIN") => Ok(text),
                Ok(_) => Err(format!("{name}: {} holds no PEM", path.display())),
                Err(error) => Err(format!("{name}: {error}")),
            };
            names.into_iter().find_map(path).map(read).transpose()
        };
        let (chain, key) = (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?);
        if chain.is_some() != key.is_some() {
            return Err("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together".into());
        }
        Ok(Self {
            authorities: file("CERTIFICATE")?,
            identity: chain.zip(key),
        })
    }

    fn for_grpc(self) -> Transport {
        let mut tls = ClientTlsConfig::new().with_enabled_roots();
        tls = tls.ca_certificates(self.authorities.map(Certificate::from_pem));
        if let Some((chain, key)) = self.identity {
            tls = tls.identity(Identity::from_pem(chain, key));
        }
        Transport::Grpc(tls.into())
    }

    fn for_http(self) -> Result<Transport, String> {
        let identity = (self
            .identity
            .map(|(chain, key)| web::identity(&chain, &key, "")))
        .transpose();
        let identity = identity.map_err(
            |_| "OTEL_EXPORTER_OTLP_CLIENT_KEY is encrypted, or is not the certificate's key",
        )?;
        Ok(Transport::Http(web::client_as(
            &self.authorities.unwrap_or_default(),
            identity,
        )))
    }
}

/// The two exporters' builders have the same methods, and no trait in common.
macro_rules! exporter {
    ($kind:ty, $transport:expr) => {
        match $transport {
            Transport::Grpc(tls) => <$kind>::builder()
                .with_tonic()
                .with_tls_config(ClientTlsConfig::clone(tls))
                .build(),
            Transport::Http(agent) => <$kind>::builder()
                .with_http()
                .with_http_client(Blocking(agent.clone()))
                .build(),
        }
    };
}

impl Telemetry {
    /// Call it before any instrument is used. Exports run on threads of their own.
    pub fn start(otlp: &Otlp, instance: &str) -> anyhow::Result<Self> {
        let registry = Registry::new();
        let resource = resource(instance);
        let scraped = opentelemetry_prometheus::exporter().with_registry(registry.clone());
        let scraped = scraped
            .without_target_info()
            .scope_info_enabled(false)
            .build()?;
        let provider = || SdkMeterProvider::builder().with_resource(resource.clone());
        let mut metrics = provider().with_reader(scraped);
        let mut gauges = None;
        let mut traces = None;
        if let Some(transport) = &otlp.metrics {
            metrics = metrics.with_periodic_exporter(exporter!(MetricExporter, transport)?);
            // `--max-lag-series` bounds them.
            let uncapped = |_: &Instrument| {
                Stream::builder()
                    .with_cardinality_limit(1 << 20)
                    .build()
                    .ok()
            };
            gauges = Some(
                provider()
                    .with_view(uncapped)
                    .with_periodic_exporter(exporter!(MetricExporter, transport)?)
                    .build(),
            );
        }
        if let Some(transport) = &otlp.traces {
            let provider = SdkTracerProvider::builder().with_resource(resource.clone());
            let provider = traces.insert(
                provider
                    .with_batch_exporter(exporter!(SpanExporter, transport)?)
                    .build(),
            );
            TRACER.get_or_init(|| provider.tracer_with_scope(instruments::scope()));
            if propagates_trace_context() {
                global::set_text_map_propagator(TraceContextPropagator::new());
            }
        }
        let metrics = metrics.build();
        global::set_meter_provider(metrics.clone());
        instruments::start_at_zero();
        Ok(Self {
            registry,
            traces,
            metrics,
            gauges,
        })
    }

    /// Unset unless metrics go over OTLP.
    pub fn meter_for_gauges(&self) -> Option<Meter> {
        Some(self.gauges.as_ref()?.meter_with_scope(instruments::scope()))
    }

    pub async fn stop(self) {
        let flush = tokio::task::spawn_blocking(move || {
            self.traces.map(|provider| provider.shutdown());
            self.metrics.shutdown().ok();
        });
        tokio::time::timeout(LAST_EXPORT, flush).await.ok();
    }
}

fn resource(instance: &str) -> Resource {
    let given = Resource::builder().build();
    let defaults = [
        ("service.name", "topicwire"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", instance),
    ];
    let is_unset = |key: &'static str| {
        given
            .get(&key.into())
            .is_none_or(|given| given.as_str().starts_with("unknown_service"))
    };
    let defaults = defaults.into_iter().filter(|(key, _)| is_unset(key));
    Resource::builder()
        .with_attributes(
            defaults.map(|(key, value)| opentelemetry::KeyValue::new(key, value.to_owned())),
        )
        .build()
}

/// Baggage is never taken up, since Produce would then store a caller's baggage in its records.
fn propagates_trace_context() -> bool {
    let chosen = variable("OTEL_PROPAGATORS").unwrap_or("tracecontext".into());
    let mut propagates = false;
    for name in chosen.split(',').map(str::trim) {
        match name {
            "tracecontext" => propagates = true,
            "baggage" | "none" => {}
            _ => tracing::warn!(name, "OTEL_PROPAGATORS: only tracecontext is propagated"),
        }
    }
    propagates
}

/// It runs on an exporter's own thread.
#[derive(Debug)]
struct Blocking(ureq::Agent);

#[tonic::async_trait]
impl HttpClient for Blocking {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        Ok(web::send(&self.0, request.map(Vec::from))?)
    }
}
