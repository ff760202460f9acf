//! The sources of scores that a placement ranks by, and their weights.

use std::fmt;

use windrose_api::cluster::{AddOnScore, PrioritizerPolicy, ScoreCoordinate, ScoreSource};

use super::{Invalid, Spread};
use crate::cluster::Cluster;

const STAGE: &str = "Prioritizer";
const BUILT_IN: [Source; 4] = [Source::Balance, Source::Steady, Source::Cpu, Source::Memory];

#[derive(Debug)]
pub(crate) struct Prioritizer {
    pub source: Source,
    pub weight: i32,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Source {
    Balance,
    Steady,
    Cpu,
    Memory,
    AddOn(AddOnScore),
}

impl fmt::Display for Source {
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
    pub(super) fn notices(&self, old: &Cluster, new: &Cluster) -> bool {
        match &self.source {
            Source::Balance | Source::Steady => false,
            Source::Cpu => old.cpu != new.cpu,
            Source::Memory => old.memory != new.memory,
            Source::AddOn(score) => {
                old.scores.get(&*score.resource_name) != new.scores.get(&*score.resource_name)
            }
        }
    }
}

/// The prioritizers whose weight is not 0. Of two configurations for one source, the later holds.
pub(super) fn compile(
    policy: Option<PrioritizerPolicy>,
    spread: &Spread,
) -> Result<Vec<Prioritizer>, Invalid> {
    let (mode, configurations) =
        policy.map(|policy| (policy.mode, policy.configurations)).unwrap_or_default();
    let mut prioritizers = match mode.as_str() {
        "" | "Additive" => {
            [Source::Balance, Source::Steady].map(|source| Prioritizer { source, weight: 1 }).into()
        }
        "Exact" => Vec::new(),
        _ => return Err(Invalid::new(STAGE, "spec.prioritizerPolicy.mode", "must be Additive or Exact")),
    };
    for (index, configuration) in configurations.into_iter().enumerate() {
        let source = source_at(configuration.score_coordinate, spread).map_err(|(field, problem)| {
            let coordinate = format!("spec.prioritizerPolicy.configurations[{index}].scoreCoordinate");
            Invalid::new(STAGE, format!("{coordinate}.{field}"), problem)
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
fn source_at(coordinate: ScoreCoordinate, spread: &Spread) -> Result<Option<Source>, (&'static str, String)> {
    match (coordinate.r#type, coordinate.built_in.as_str(), coordinate.add_on) {
        (ScoreSource::AddOn, _, Some(score)) => Ok(Some(Source::AddOn(score))),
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
