//! `--feature-gates`, as Kubernetes' components take it.

use std::collections::BTreeMap;

/// The `--feature-gates` flag, with settings like `A=true,B=false`. The last setting for a name wins.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct FeatureGates {
    /// Turns optional features on or off
    #[arg(long = "feature-gates", value_name = "NAME=BOOL", value_delimiter = ',', value_parser = Self::parse_setting)]
    settings: Vec<(String, bool)>,
}

impl FeatureGates {
    /// Returns the value of each `known` feature gate, given as its name and default. Fails if the flag names any
    /// other.
    pub fn resolve<const N: usize>(&self, known: [(&str, bool); N]) -> anyhow::Result<[bool; N]> {
        let mut settings: BTreeMap<_, _> =
            self.settings.iter().map(|(name, on)| (name.as_str(), *on)).collect();
        let values = known.map(|(name, default)| settings.remove(name).unwrap_or(default));
        if let Some(unknown) = settings.keys().next() {
            let names = known.map(|(name, _)| name).join(", ");
            anyhow::bail!("there is no feature gate {unknown}; the gates are {names}");
        }
        Ok(values)
    }

    /// Parses one `NAME=BOOL`.
    pub fn parse_setting(text: &str) -> Result<(String, bool), &'static str> {
        let parts = text
            .split_once('=')
            .and_then(|(name, on)| Some((name.trim().to_owned(), on.trim().parse().ok()?)));
        parts.ok_or("write it as NAME=true or NAME=false")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_setting_holds_and_a_misspelt_gate_is_refused() {
        let gates = FeatureGates {
            settings: ["A=true", " A = false"]
                .map(|setting| FeatureGates::parse_setting(setting).unwrap())
                .to_vec(),
        };
        assert_eq!(gates.resolve([("A", true), ("B", true)]).unwrap(), [false, true]);
        assert_eq!(
            gates.resolve([("B", true)]).unwrap_err().to_string(),
            "there is no feature gate A; the gates are B"
        );
    }
}
