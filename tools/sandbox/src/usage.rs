//! What a process takes of the machine, for the benchmarks. It needs Linux's `/proc`.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result};

const TICK: Duration = Duration::from_millis(10);

/// A process's CPU time, and its memory in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    /// User and system time so far.
    pub cpu: Duration,
    pub resident: u64,
    /// The most that was ever resident.
    pub peak: u64,
    /// The heap and the stacks. The binary's own pages are shared, and the kernel may drop them.
    pub anonymous: u64,
}

impl Usage {
    pub fn of(pid: u32) -> Result<Self> {
        let read = |file| read_to_string(format!("/proc/{pid}/{file}")).ok();
        let usage = read("stat").zip(read("status")).and_then(|(stat, status)| Self::parse(&stat, &status));
        usage.with_context(|| format!("the process {pid} has ended"))
    }

    fn parse(stat: &str, status: &str) -> Option<Self> {
        let (_, after_name) = stat.rsplit_once(") ")?;
        let ticks: Option<u32> =
            after_name.split(' ').skip(11).take(2).map(|field| field.parse::<u32>().ok()).sum();
        let bytes = |row| {
            let kib = status.lines().find_map(|line| line.strip_prefix(row))?.split_whitespace().next()?;
            Some(kib.parse::<u64>().ok()? << 10)
        };
        Some(Self {
            cpu: TICK * ticks?,
            resident: bytes("VmRSS:")?,
            peak: bytes("VmHWM:")?,
            anonymous: bytes("RssAnon:")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_found_whatever_the_process_is_called() {
        let stat = "7 (a) b) S 1 7 7 0 -1 4194304 100 0 0 0 150 25 9 9 20 0 1";
        let status = "VmHWM:\t       3 kB\nVmRSS:\t       2 kB\nRssAnon:\t       1 kB\n";
        let expected =
            Usage { cpu: Duration::from_millis(1750), resident: 2048, peak: 3072, anonymous: 1024 };
        assert_eq!(Usage::parse(stat, status), Some(expected));
        assert_eq!(Usage::parse(stat, "State:\tZ (zombie)\n"), None);
    }
}
