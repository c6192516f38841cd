//! Spans, sent by OTLP. Without an endpoint there are none, and `traceparent` passes as any other header.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hearth_model::config::TraceSettings;
use hyper::HeaderMap;
use hyper::header::HeaderName;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider, SpanData};

const HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

static EXPORT: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// Warns once each time that the collector stops taking spans.
#[derive(Debug)]
struct Watched {
    exporter: SpanExporter,
    is_failing: AtomicBool,
}

impl opentelemetry_sdk::trace::SpanExporter for Watched {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.exporter.export(batch).await;
        if let (false, Err(error)) = (self.is_failing.swap(outcome.is_err(), Ordering::Relaxed), &outcome) {
            tracing::warn!("spans are dropped, as `traces.endpoint` does not take them: {error}");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

/// Spans wait in a queue of 2048, and are dropped when that is full. Blocks.
pub fn start(settings: &TraceSettings, node: &str) -> anyhow::Result<()> {
    let exporter = SpanExporter::builder().with_http().with_endpoint(&settings.url).build()?;
    let about = [("service.version", env!("CARGO_PKG_VERSION")), ("service.instance.id", node)];
    let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or("hearth".into());
    let resource = Resource::builder().with_service_name(name).with_attributes(about.map(attribute));
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(Watched { exporter, is_failing: false.into() })
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(settings.sample))))
        .with_resource(resource.build())
        .build();
    let tracer = provider.tracer("hearth");
    let _ = EXPORT.set((provider, tracer));
    Ok(())
}

/// Blocks.
pub fn flush() {
    EXPORT.get().map(|(provider, _)| provider.shutdown_with_timeout(FLUSH_TIMEOUT));
}

fn attribute((key, value): (&'static str, &str)) -> KeyValue {
    KeyValue::new(key, value.to_owned())
}

/// It ends when it is dropped.
#[derive(Default)]
pub struct Span(Option<Context>);

impl Span {
    fn begin<'a>(
        kind: SpanKind,
        name: impl FnOnce() -> String,
        header: impl Fn(&'static str) -> Option<&'a str>,
    ) -> Self {
        Self(EXPORT.get().map(|(_, tracer)| {
            let given = HEADERS.into_iter().filter_map(|name| Some((name.to_owned(), header(name)?.to_owned())));
            let parent =
                TraceContextPropagator::new().extract_with_context(&Context::new(), &HashMap::<_, _>::from_iter(given));
            parent.with_span(tracer.span_builder(name()).with_kind(kind).start_with_context(tracer, &parent))
        }))
    }

    pub fn serving<'a>(name: impl FnOnce() -> String, header: impl Fn(&'static str) -> Option<&'a str>) -> Self {
        Self::begin(SpanKind::Server, name, header)
    }

    /// For an attempt of a queued request with these headers.
    pub fn consuming(name: impl FnOnce() -> String, headers: &HeaderMap) -> Self {
        Self::begin(SpanKind::Consumer, name, |name| headers.get(name)?.to_str().ok())
    }

    /// For a request out of a sandbox. One that is in no trace is left alone: its upstream must not be told of one.
    pub fn calling(name: impl FnOnce() -> String, headers: &HeaderMap) -> Self {
        match headers.contains_key(HEADERS[0]) {
            true => Self::begin(SpanKind::Client, name, |name| headers.get(name)?.to_str().ok()),
            false => Self::default(),
        }
    }

    /// Empty values are left out.
    pub fn describe<'a, const N: usize>(&self, attributes: impl FnOnce() -> [(&'static str, &'a str); N]) {
        if let Some(context) = &self.0 {
            context
                .span()
                .set_attributes(attributes().into_iter().filter(|(_, value)| !value.is_empty()).map(attribute));
        }
    }

    /// Makes this the parent of whatever gets these headers.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        let Some(context) = &self.0 else { return };
        let mut own = HashMap::new();
        TraceContextPropagator::new().inject_context(context, &mut own);
        for name in HEADERS {
            match own.remove(name).filter(|value| !value.is_empty()).and_then(|value| value.try_into().ok()) {
                Some(value) => headers.insert(HeaderName::from_static(name), value),
                None => headers.remove(name),
            };
        }
    }

    pub fn answered(&self, status: u16) {
        let Some(context) = &self.0 else { return };
        context.span().set_attribute(KeyValue::new("http.response.status_code", i64::from(status)));
        if status >= 500 {
            self.failed("");
        }
    }

    pub fn failed(&self, cause: &str) {
        self.0.iter().for_each(|context| context.span().set_status(Status::error(cause.to_owned())));
    }
}
