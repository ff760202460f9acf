use std::time::Duration;

/// Exponential backoff up to a limit, with jitter so that a fleet does not retry in step.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub limit: Duration,
}

impl Backoff {
    /// The wait after `failures` failures in a row, counted from 1.
    pub fn after(self, failures: u32) -> Duration {
        let factor = 2_u32.saturating_pow(failures.saturating_sub(1));
        self.first.saturating_mul(factor).min(self.limit).mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_and_stop_at_the_limit() {
        let backoff = Backoff { first: Duration::from_secs(2), limit: Duration::from_secs(60) };
        for (failures, longest) in [(1, 2), (2, 4), (5, 32), (6, 60), (u32::MAX, 60)] {
            let wait = backoff.after(failures);
            assert!((Duration::from_secs(longest / 2)..=Duration::from_secs(longest)).contains(&wait));
        }
    }
}
