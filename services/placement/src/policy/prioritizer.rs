//! The sources of scores that a placement ranks by, and their weights.

use std::fmt;

use windrose_api::cluster::{AddOnScore, PrioritizerPolicy, ScoreCoordinate, ScoreSource};

use super::{Misconfiguration, Spread};
use crate::cluster::Cluster;

const STAGE: &str = "Prioritizer";
const BUILT_IN: [PrioritizerSource; 4] = [
    PrioritizerSource::Balance,
    PrioritizerSource::Steady,
    PrioritizerSource::Cpu,
    PrioritizerSource::Memory,
];

/// One weighted score. Clusters are ranked by the sum of these.
#[derive(Debug)]
pub(crate) struct Prioritizer {
    pub source: PrioritizerSource,
    pub weight: i32,
}

#[derive(Debug, PartialEq)]
pub(crate) enum PrioritizerSource {
    Balance,
    Steady,
    Cpu,
    Memory,
    AddOn(AddOnScore),
}

impl fmt::Display for PrioritizerSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Balance => write!(f, "Balance"),
            Self::Steady => write!(f, "Steady"),
            Self::Cpu => write!(f, "ResourceAllocatableCPU"),
            Self::Memory => write!(f, "ResourceAllocatableMemory"),
            Self::AddOn(score) => write!(f, "AddOn/{}/{}", score.resource_name, score.score_name),
        }
    }
}

impl Prioritizer {
    pub(super) fn is_affected_by(&self, old: &Cluster, new: &Cluster) -> bool {
        match &self.source {
            PrioritizerSource::Balance | PrioritizerSource::Steady => false,
            PrioritizerSource::Cpu => old.cpu != new.cpu,
            PrioritizerSource::Memory => old.memory != new.memory,
            PrioritizerSource::AddOn(score) => {
                old.scores.get(&*score.resource_name) != new.scores.get(&*score.resource_name)
            }
        }
    }
}

/// The prioritizers whose weight is not 0. Of two configurations for one source, the later holds.
pub(super) fn compile(
    policy: Option<PrioritizerPolicy>,
    spread: &Spread,
) -> Result<Vec<Prioritizer>, Misconfiguration> {
    let (mode, configurations) =
        policy.map(|policy| (policy.mode, policy.configurations)).unwrap_or_default();
    let mut prioritizers = match mode.as_str() {
        "" | "Additive" => [PrioritizerSource::Balance, PrioritizerSource::Steady]
            .map(|source| Prioritizer { source, weight: 1 })
            .into(),
        "Exact" => Vec::new(),
        _ => {
            return Err(Misconfiguration::new(
                STAGE,
                "spec.prioritizerPolicy.mode",
                "must be Additive or Exact",
            ));
        }
    };
    for (index, configuration) in configurations.into_iter().enumerate() {
        let source = source_at(configuration.score_coordinate, spread).map_err(|(field, problem)| {
            let coordinate = format!("spec.prioritizerPolicy.configurations[{index}].scoreCoordinate");
            Misconfiguration::new(STAGE, format!("{coordinate}.{field}"), problem)
        });
        match source {
            Ok(Some(source)) => {
                prioritizers.retain(|earlier| earlier.source != source);
                prioritizers.push(Prioritizer { source, weight: configuration.weight });
            }
            Err(invalid) if configuration.weight != 0 => return Err(invalid),
            Ok(None) | Err(_) => {}
        }
    }
    prioritizers.retain(|prioritizer| prioritizer.weight != 0);
    Ok(prioritizers)
}

/// `None` for Spread, which gives no score: the spread policy applies with or without it.
fn source_at(
    coordinate: ScoreCoordinate,
    spread: &Spread,
) -> Result<Option<PrioritizerSource>, (&'static str, String)> {
    match (coordinate.r#type, coordinate.built_in.as_str(), coordinate.add_on) {
        (ScoreSource::AddOn, _, Some(score)) => Ok(Some(PrioritizerSource::AddOn(score))),
        (ScoreSource::AddOn, _, None) => Err(("addOn", "is required when the type is AddOn".to_owned())),
        (_, "Spread", _) if spread.is_empty() => Err(("builtIn", "Spread needs a spreadPolicy".to_owned())),
        (_, "Spread", _) => Ok(None),
        (_, name, _) => {
            BUILT_IN.into_iter().find(|source| source.to_string() == name).map(Some).ok_or_else(|| {
                (
                    "builtIn",
                    format!(
                        "{name:?} is not one of {}",
                        BUILT_IN.map(|source| source.to_string()).join(", ")
                    ),
                )
            })
        }
    }
}
