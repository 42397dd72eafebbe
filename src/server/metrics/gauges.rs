//! Gauges that exist for one scrape, so that a series is absent once its value is unknown.

use std::collections::BTreeMap;

use prometheus::proto::{Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A name, and its help.
pub type Name = (&'static str, &'static str);
pub type Labels<'a> = &'a [(&'a str, &'a str)];

/// Declares a constant for each gauge, and `NAMES` for them all.
macro_rules! declare {
    ($($constant:ident = $name:literal, $help:literal;)*) => {
        $(const $constant: Name = ($name, $help);)*
        pub const NAMES: &[Name] = &[$($constant),*];
    };
}
pub(super) use declare;

pub struct Gauges {
    common: Vec<LabelPair>,
    families: BTreeMap<Name, Vec<Metric>>,
}

impl Gauges {
    pub fn new(common: Labels) -> Self {
        Self {
            common: common.iter().map(pair).collect(),
            families: BTreeMap::new(),
        }
    }

    pub fn set(&mut self, name: Name, labels: Labels, value: impl Into<Option<f64>>) {
        let Some(value) = value.into() else {
            return;
        };
        let labels = self.common.iter().cloned().chain(labels.iter().map(pair));
        let mut metric = Metric::from_label(labels.collect());
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
        self.families.entry(name).or_default().push(metric);
    }

    pub fn finish(self) -> impl Iterator<Item = MetricFamily> {
        self.families.into_iter().map(|((name, help), metrics)| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(MetricType::GAUGE);
            family.set_metric(metrics);
            family
        })
    }
}

fn pair(&(name, value): &(&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value.to_owned());
    pair
}
