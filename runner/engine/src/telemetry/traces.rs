//! The spans that are sent to an OpenTelemetry collector. `docs/observability.md` describes them for users.
//!
//! They are `tracing` spans with a target of their own, which [`start`] returns a layer for. Without a collector that
//! target is disabled: the spans then cost nothing, and `traceparent` passes through like any other header.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hearth_model::FunctionKey;
use hearth_model::config::TraceSettings;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider, SpanData};
use tracing::field::Empty;
use tracing::{Level, Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::{Layer, Registry};

/// The `tracing` target of the exported spans. Nothing else is exported, so no log line can reach the collector.
pub const TARGET: &str = "otlp";

const TRACEPARENT: &str = "traceparent";
pub const TRACE_HEADERS: [&str; 2] = [TRACEPARENT, "tracestate"];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// A sandbox chooses its requests' methods, so they are cut to this length.
const MAX_METHOD_BYTES: usize = 16;

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

pub type ExportLayer = Box<dyn Layer<Registry> + Send + Sync>;

/// Starts the exporter, and returns the layer that feeds it. Up to 2048 spans wait for the collector, and any more are
/// dropped. This function blocks.
pub fn start(settings: &TraceSettings, node: &str) -> anyhow::Result<ExportLayer> {
    let exporter = SpanExporter::builder().with_http().with_endpoint(&settings.url).build()?;
    let resource = Resource::builder()
        .with_service_name(std::env::var("OTEL_SERVICE_NAME").unwrap_or("hearth".into()))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", node.to_owned()));
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(WarningExporter { exporter, is_failing: false.into() })
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(settings.sample))))
        .with_resource(resource.build())
        .build();
    let layer = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("hearth"))
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false)
        .with_context_activation(false);
    let _ = PROVIDER.set(provider);
    Ok(layer.with_filter(Targets::new().with_target(TARGET, Level::INFO)).boxed())
}

/// Sends the spans that are still waiting, and stops the exporter. This function blocks.
pub fn shut_down() {
    if let Some(provider) = PROVIDER.get() {
        let _ = provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// Returns the span for a call or a webhook delivery. `header` looks up a header of the request.
pub fn invoke_span<'a>(
    function: &FunctionKey,
    invocation: &str,
    method: &str,
    header: impl Fn(&'static str) -> Option<&'a str>,
) -> Span {
    let span = info_span!(
        target: TARGET,
        parent: None,
        "invoke",
        otel.name = format!("invoke {}", function.name),
        otel.kind = "server",
        hearth.org = function.org,
        hearth.invocation = invocation,
        http.request.method = method,
        hearth.forwarded = Empty,
        hearth.start = Empty,
        hearth.sandbox = Empty,
        "error.type" = Empty,
    );
    continue_trace(span, header)
}

/// Returns the span for one attempt of a queued request that has these headers.
pub fn attempt_span(function: &FunctionKey, invocation: &str, trigger: &str, headers: &HeaderMap) -> Span {
    let span = info_span!(
        target: TARGET,
        parent: None,
        "attempt",
        otel.name = format!("attempt {}", function.name),
        otel.kind = "consumer",
        hearth.org = function.org,
        hearth.invocation = invocation,
        hearth.trigger = trigger,
    );
    continue_trace(span, |name| headers.get(name)?.to_str().ok())
}

/// Returns the span for a request out of a sandbox. A request that is part of no trace gets a disabled span, because
/// its upstream must not be sent a trace header that the sandbox did not ask for.
pub fn egress_span<B>(org: &str, sandbox: &str, destination: &dyn ToString, request: &hyper::Request<B>) -> Span {
    let headers = request.headers();
    if !headers.contains_key(TRACEPARENT) {
        return Span::none();
    }
    let method = request.method().as_str();
    let span = info_span!(
        target: TARGET,
        parent: None,
        "egress",
        otel.kind = "client",
        hearth.org = org,
        hearth.sandbox = sandbox,
        http.request.method = method.get(..MAX_METHOD_BYTES).unwrap_or(method),
        server.address = destination.to_string(),
    );
    continue_trace(span, |name| headers.get(name)?.to_str().ok())
}

/// Makes `span` a child of the span that the request's trace headers name, if they name one.
fn continue_trace<'a>(span: Span, header: impl Fn(&'static str) -> Option<&'a str>) -> Span {
    if span.is_disabled() {
        return span;
    }
    let mut given = HashMap::new();
    for name in TRACE_HEADERS {
        if let Some(value) = header(name) {
            given.insert(name.to_owned(), value.to_owned());
        }
    }
    let _ = span.set_parent(TraceContextPropagator::new().extract_with_context(&Context::new(), &given));
    span
}

/// Sets the trace headers of an outgoing request, so that `span` becomes the parent of the receiver's spans.
pub fn inject(span: &Span, headers: &mut HeaderMap) {
    if span.is_disabled() {
        return;
    }
    let mut own = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut own);
    for name in TRACE_HEADERS {
        match own.remove(name).map(HeaderValue::try_from) {
            Some(Ok(value)) if !value.is_empty() => headers.insert(name, value),
            _ => headers.remove(name),
        };
    }
}

/// Records the status of the response. A 5xx marks the span as failed.
pub fn record_status(span: &Span, status: u16) {
    span.set_attribute("http.response.status_code", i64::from(status));
    if status >= 500 {
        let no_cause = "";
        record_failure(span, no_cause);
    }
}

pub fn record_failure(span: &Span, cause: &'static str) {
    span.set_status(Status::error(cause));
}

/// An exporter that logs one warning each time that the collector stops taking spans.
#[derive(Debug)]
struct WarningExporter {
    exporter: SpanExporter,
    is_failing: AtomicBool,
}

impl opentelemetry_sdk::trace::SpanExporter for WarningExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.exporter.export(batch).await;
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        if !was_failing && let Err(error) = &outcome {
            tracing::warn!("spans are dropped, as `traces.endpoint` does not take them: {error}");
        }
        outcome
    }

    /// Without this, the spans would lose the service's name, version and instance.
    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
