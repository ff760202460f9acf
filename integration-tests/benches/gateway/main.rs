//! Status reads and open watches through the gateway, with TLS on both hops.
//!
//! `cargo bench -p windrose --bench gateway -- reads [SECONDS]`, by default 10 for each measurement.
//! `cargo bench -p windrose --bench gateway -- watches [COUNT] [SECONDS]`, by default 2000 and 100.
//! With neither word it does both. With the word `traced`, spans are exported to a Jaeger.

mod reads;
mod setup;
mod watches;

use std::time::Duration;

use anyhow::Result;

use crate::setup::GatewaySetup;

// One thread, so that the load takes no more than its share of the machine.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let says = |word: &str| std::env::args().any(|arg| arg == word);
    let mut numbers = std::env::args().filter_map(|arg| arg.parse::<u32>().ok());
    let mut number = |default| numbers.next().unwrap_or(default);
    if says("reads") || !says("watches") {
        let time = Duration::from_secs(number(10).into());
        reads::measure(&GatewaySetup::start(says("traced")).await?, time).await?;
    }
    if says("watches") || !says("reads") {
        let count = number(2000);
        let time = Duration::from_secs(number(100).into());
        watches::measure(&GatewaySetup::start(says("traced")).await?, count, time).await?;
    }
    Ok(())
}
