//! Gives the gauges of a scrape to OTLP, under the same names.

use std::{collections::HashMap, sync::Arc};

use opentelemetry::{KeyValue, metrics::Meter};
use parking_lot::Mutex;
use prometheus::proto::{LabelPair, MetricFamily};

use super::gauges::Name;

/// The SDK calls back in the order of `names`, so the first reads the gauges for all.
pub fn observe(
    meter: &Meter,
    names: &[Name],
    read: impl Fn() -> Vec<MetricFamily> + Clone + Send + Sync + 'static,
) {
    let unsent = Arc::new(Mutex::new(HashMap::new()));
    for (index, &(name, help)) in names.iter().enumerate() {
        let unsent = unsent.clone();
        let read = read.clone();
        let gauge = meter.f64_observable_gauge(name).with_description(help);
        let gauge = gauge.with_callback(move |observer| {
            let mut unsent = unsent.lock();
            if index == 0 {
                *unsent = read()
                    .into_iter()
                    .map(|family| (family.name().to_owned(), family))
                    .collect();
            }
            let attribute = |label: &LabelPair| {
                KeyValue::new(label.name().to_owned(), label.value().to_owned())
            };
            for series in unsent
                .remove(name)
                .iter()
                .flat_map(MetricFamily::get_metric)
            {
                let attributes = Vec::from_iter(series.get_label().iter().map(attribute));
                observer.observe(series.get_gauge().get_value(), &attributes);
            }
        });
        gauge.build();
    }
}
