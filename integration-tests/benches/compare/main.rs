//! Windrose beside Open Cluster Management, on the same workload.
//!
//! `cargo bench -p windrose --bench compare -- hub|agent [SIZE]`. `WINDROSE_OCM_BINARIES` names a folder
//! with OCM's `placement` and `work`. Each product gets fresh control planes with Windrose's CRDs and no
//! admission, runs as one replica with no rate limit, and is driven and observed through the Kubernetes API.

mod agent;
mod cluster;
mod hub;
mod product;
#[path = "../../support/rest.rs"]
#[allow(dead_code, clippy::unwrap_used, reason = "the tests use the rest of it")]
mod rest;
mod table;
mod workload;

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::product::{OCM_VARIABLE, Product};

#[derive(Parser)]
struct Arguments {
    part: MeasuredComponent,
    /// How many clusters the hub has, or how many works the agent gets [default: 1000 and 300]
    size: Option<NonZeroUsize>,
    /// Cargo passes this flag to every benchmark.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum MeasuredComponent {
    Hub,
    Agent,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { part: component, size, .. } = Arguments::parse();
    let ocm = Product::ocm()?;
    let (default, things) = match component {
        MeasuredComponent::Hub => (1000, "clusters"),
        MeasuredComponent::Agent => (300, "works"),
    };
    let size = size.map_or(default, NonZeroUsize::get);
    let measure = async |product: &Product| {
        eprintln!("Measuring {} with {size} {things}", product.name());
        let rows = match component {
            MeasuredComponent::Hub => hub::measure(product, size).await,
            MeasuredComponent::Agent => agent::measure(product, size).await,
        };
        rows.with_context(|| format!("cannot measure {}", product.name()))
    };
    let ours = measure(&Product::Windrose).await?;
    let theirs = match &ocm {
        Some(ocm) => Some(measure(ocm).await?),
        None => None,
    };
    table::print(&format!("{size} {things}"), &ours, theirs.as_deref());
    if theirs.is_none() {
        println!("OCM's column is skipped: {OCM_VARIABLE} names no folder of its programs.");
    }
    Ok(())
}
