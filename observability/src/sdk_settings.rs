//! Reads the variables for sampling and batching. The SDK would ignore a typo in silence, and take any number.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use opentelemetry_sdk::trace::{BatchConfig, BatchConfigBuilder, Sampler};

/// The queue is allocated whole at startup.
const SPAN_COUNTS: RangeInclusive<usize> = 1..=1_000_000;
/// With no delay, the exporter's thread would never sleep.
const DELAY_MILLIS: RangeInclusive<u64> = 1..=3_600_000;

/// Which spans are exported, and in what batches.
pub(crate) struct SdkSettings {
    pub sampler: Sampler,
    pub batches: BatchConfig,
}

impl SdkSettings {
    /// The settings, and a warning for each value that was ignored. `lookup` gives a variable's value, unless it is empty.
    pub(crate) fn read(lookup: &dyn Fn(&str) -> Option<String>) -> (Self, Vec<String>) {
        let mut reader = Reader { lookup, warnings: Vec::new() };
        let sampler = reader.sampler();
        // The defaults are the specification's. They are given, or the builder would read the variables itself.
        let batches = BatchConfigBuilder::default()
            .with_max_queue_size(reader.number("OTEL_BSP_MAX_QUEUE_SIZE", &SPAN_COUNTS).unwrap_or(2048))
            .with_max_export_batch_size(
                reader.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", &SPAN_COUNTS).unwrap_or(512),
            )
            .with_scheduled_delay(Duration::from_millis(
                reader.number("OTEL_BSP_SCHEDULE_DELAY", &DELAY_MILLIS).unwrap_or(5000),
            ));
        (Self { sampler, batches: batches.build() }, reader.warnings)
    }
}

struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn sampler(&mut self) -> Sampler {
        let name = (self.lookup)("OTEL_TRACES_SAMPLER").map(|name| name.trim().to_ascii_lowercase());
        let name = name.as_deref().unwrap_or("parentbased_always_on");
        let root_name = name.strip_prefix("parentbased_");
        let root = match root_name.unwrap_or(name) {
            "always_on" => Sampler::AlwaysOn,
            "always_off" => Sampler::AlwaysOff,
            "traceidratio" => Sampler::TraceIdRatioBased(
                self.number("OTEL_TRACES_SAMPLER_ARG", &(0.0..=1.0)).unwrap_or(1.0),
            ),
            _ => {
                let expected = "always_on, always_off or traceidratio, with or without parentbased_ in front";
                self.warnings.push(format!("OTEL_TRACES_SAMPLER is ignored: it must be {expected}"));
                return Sampler::ParentBased(Box::new(Sampler::AlwaysOn));
            }
        };
        if root_name.is_some() { Sampler::ParentBased(Box::new(root)) } else { root }
    }

    fn number<T: FromStr + PartialOrd + std::fmt::Display>(
        &mut self,
        name: &str,
        range: &RangeInclusive<T>,
    ) -> Option<T> {
        let number = (self.lookup)(name)?.trim().parse().ok().filter(|number| range.contains(number));
        if number.is_none() {
            self.warnings.push(format!(
                "{name} is ignored: it must be a number from {} to {}",
                range.start(),
                range.end()
            ));
        }
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads variables that are given without their prefix. Returns the settings as text, and the warnings.
    fn read(variables: &str) -> (String, Vec<String>) {
        let (SdkSettings { sampler, batches }, warnings) = SdkSettings::read(&|name| {
            let prefix = format!("{}=", name.strip_prefix("OTEL_")?);
            variables.split(' ').find_map(|variable| variable.strip_prefix(&prefix)).map(String::from)
        });
        (format!("{sampler:?} {batches:?}"), warnings)
    }

    #[test]
    fn a_good_value_takes_effect() {
        for (variables, expected) in [
            (
                "TRACES_SAMPLER=ParentBased_TraceIdRatio TRACES_SAMPLER_ARG=0.1",
                "ParentBased(TraceIdRatioBased(0.1))",
            ),
            ("TRACES_SAMPLER=always_off", "AlwaysOff "),
            ("BSP_SCHEDULE_DELAY=50", "50ms"),
            ("BSP_MAX_QUEUE_SIZE=7", "max_export_batch_size: 7"),
        ] {
            let (settings, warnings) = read(variables);
            assert!(settings.contains(expected) && warnings.is_empty(), "{settings} {warnings:?}");
        }
    }

    #[test]
    fn a_bad_value_is_named_and_leaves_the_default() {
        for (good, bad) in [
            ("", "TRACES_SAMPLER=alwayson"),
            ("TRACES_SAMPLER=traceidratio", "TRACES_SAMPLER_ARG=10%"),
            ("TRACES_SAMPLER=traceidratio", "TRACES_SAMPLER_ARG=10"),
            ("", "BSP_SCHEDULE_DELAY=5s"),
            ("", "BSP_SCHEDULE_DELAY=0"),
            ("", "BSP_MAX_QUEUE_SIZE=99999999999999"),
            ("", "BSP_MAX_EXPORT_BATCH_SIZE=0"),
        ] {
            let (settings, warnings) = read(&format!("{good} {bad}"));
            assert_eq!(settings, read(good).0);
            assert!(warnings[0].starts_with(&format!("OTEL_{} is ignored", bad.split('=').next().unwrap())));
        }
    }
}
