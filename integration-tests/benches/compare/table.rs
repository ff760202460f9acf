//! The figures, as a Markdown table.

use std::fmt;
use std::time::Duration;

pub(crate) type Row = (&'static str, Measurement);

#[derive(Clone, Copy)]
pub(crate) enum Measurement {
    Time(Duration),
    NotWithin(Duration),
    Mebibytes(f64),
    Count(f64),
    Quotient(f64),
}

impl Measurement {
    fn value(self) -> Option<f64> {
        match self {
            Self::Time(time) => Some(time.as_secs_f64()),
            Self::NotWithin(_) => None,
            Self::Mebibytes(value) | Self::Count(value) | Self::Quotient(value) => Some(value),
        }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(time) => write!(f, "{:.2} s", time.as_secs_f64()),
            Self::NotWithin(limit) => write!(f, "Not within {} s", limit.as_secs()),
            Self::Mebibytes(size) => write!(f, "{size:.0} MiB"),
            Self::Count(count) => write!(f, "{count:.0}"),
            Self::Quotient(quotient) => write!(f, "{quotient:.2}"),
        }
    }
}

pub(crate) fn print(title: &str, ours: &[Row], theirs: Option<&[Row]>) {
    let Some(theirs) = theirs else {
        println!("| {title} | Windrose |\n|---|---|");
        ours.iter().for_each(|(label, figure)| println!("| {label} | {figure} |"));
        return;
    };
    println!("| {title} | Windrose | OCM | Ratio |\n|---|---|---|---|");
    for ((label, ours), (_, theirs)) in ours.iter().zip(theirs) {
        let both = ours.value().zip(theirs.value().filter(|divisor| *divisor > 0.0));
        let ratio = both.map(|(ours, theirs)| format!("{:.3}", ours / theirs));
        println!("| {label} | {ours} | {theirs} | {} |", ratio.unwrap_or_default());
    }
}
