//! One scrape's samples. Nothing is kept between scrapes, so a rank's series end when it does.
//!
//! The crate's own metric vectors will not do: they hash label values with nothing between them,
//! and so take pid 12 with rank 3 for pid 1 with rank 23.

use std::collections::BTreeMap;

use anyhow::Result;
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};

use crate::style;

const MAX_LABEL_CHARS: usize = 128;

/// A metric is a counter if its name ends in `_total`, and otherwise a gauge.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, String)>);

#[derive(Default)]
pub struct Page(BTreeMap<Metric, BTreeMap<Labels, f64>>);

impl Labels {
    pub fn and(&self, name: &'static str, value: &str) -> Self {
        let value: String = value.chars().take(MAX_LABEL_CHARS).collect();
        let mut labels = self.clone();
        labels.0.push((name, style::sanitize(&value)));
        labels
    }
}

impl Page {
    pub fn add(&mut self, metric: Metric, labels: &Labels, amount: f64) {
        *self.sample(metric, labels) += amount;
    }

    pub fn raise_to(&mut self, metric: Metric, labels: &Labels, value: f64) {
        let sample = self.sample(metric, labels);
        *sample = sample.max(value);
    }

    pub fn encode(self) -> Result<String> {
        let families: Vec<_> = self.0.into_iter().map(family).collect();
        Ok(TextEncoder::new().encode_to_string(&families)?)
    }

    fn sample(&mut self, metric: Metric, labels: &Labels) -> &mut f64 {
        let samples = self.0.entry(metric).or_default();
        samples.entry(labels.clone()).or_default()
    }
}

fn family((metric, samples): (Metric, BTreeMap<Labels, f64>)) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(metric.name.into());
    family.set_help(metric.help.into());
    family.set_field_type(if metric.name.ends_with("_total") {
        MetricType::COUNTER
    } else {
        MetricType::GAUGE
    });
    family.set_metric(samples.into_iter().map(sample).collect());
    family
}

/// The encoder reads whichever value suits the family.
fn sample((labels, value): (Labels, f64)) -> proto::Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let mut sample = proto::Metric::from_label(labels.0.into_iter().map(pair).collect());
    let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
    counter.set_value(value);
    gauge.set_value(value);
    sample.set_counter(counter);
    sample.set_gauge(gauge);
    sample
}
