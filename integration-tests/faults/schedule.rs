//! Which faults a seed stands for. No I/O.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;

/// Faults begin this far apart on average, so several are in force at once.
const MEAN_GAP: Duration = Duration::from_millis(1100);
/// Longer than a replica's Lease lasts.
const PAST_THE_LEASE: Duration = Duration::from_secs(14);
const BRIEF: Duration = Duration::from_secs(2);
/// What a restart is taken to cost, during which its target is left alone.
const RECOVERY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Harm {
    Kill,
    Terminate,
    Pause,
    CutLink,
    StallLink,
    KillHubApiServer,
    KillClusterApiServer,
    CompactEtcd,
    KillCollector,
    KillSimulated,
    StallSimulated,
    MisspellLabel,
    MisspellSelector,
    DeletePlacement,
    DeleteBinding,
    DeleteSet,
    DeleteClusterNamespace,
}

/// The relative frequency of each kind of fault, among the kinds that have a target.
const WEIGHTS: [(Harm, usize); 17] = [
    (Harm::MisspellLabel, 40),
    (Harm::MisspellSelector, 30),
    (Harm::DeletePlacement, 20),
    (Harm::DeleteBinding, 15),
    (Harm::DeleteSet, 15),
    (Harm::DeleteClusterNamespace, 5),
    (Harm::Kill, 28),
    (Harm::Terminate, 14),
    (Harm::Pause, 14),
    (Harm::CutLink, 20),
    (Harm::StallLink, 9),
    (Harm::KillHubApiServer, 3),
    (Harm::KillClusterApiServer, 1),
    (Harm::CompactEtcd, 8),
    (Harm::KillCollector, 3),
    (Harm::KillSimulated, 8),
    (Harm::StallSimulated, 4),
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fault {
    /// The time since the previous fault began.
    pub gap: Duration,
    pub harm: Harm,
    pub target: String,
    pub lasts: Duration,
}

/// The names of everything that a fault can hit.
pub(super) struct Targets {
    pub processes: Vec<String>,
    pub links: Vec<String>,
    pub clusters: Vec<String>,
    /// Groups of the simulated agents that follow a broker.
    pub simulated: Vec<String>,
    /// If this is empty, users make no mistakes.
    pub placements: Vec<String>,
}

impl Targets {
    fn of(&self, kind: Harm) -> Vec<String> {
        match kind {
            Harm::Kill | Harm::Terminate | Harm::Pause => self.processes.clone(),
            Harm::CutLink | Harm::StallLink => self.links.clone(),
            Harm::KillClusterApiServer => self.clusters.clone(),
            Harm::KillSimulated | Harm::StallSimulated => self.simulated.clone(),
            Harm::KillHubApiServer => vec!["hub".to_owned()],
            Harm::CompactEtcd => vec!["etcd".to_owned()],
            Harm::KillCollector => vec!["jaeger".to_owned()],
            _ if self.placements.is_empty() => Vec::new(),
            Harm::MisspellLabel | Harm::DeleteClusterNamespace => self.clusters.clone(),
            Harm::MisspellSelector | Harm::DeletePlacement => self.placements.clone(),
            Harm::DeleteBinding | Harm::DeleteSet => vec!["sandbox".to_owned()],
        }
    }
}

impl Fault {
    /// Faults with the same key run one after another. A replica and its proxy have different keys.
    pub(super) fn subject(&self) -> (bool, String) {
        (matches!(self.harm, Harm::CutLink | Harm::StallLink), self.target.clone())
    }
}

/// `count` faults in the order of time. Every kind of fault is among them, if there is room.
pub(super) fn round(rng: &mut Rng, count: usize, targets: &Targets) -> Vec<Fault> {
    let possible = WEIGHTS.iter().filter(|(kind, _)| !targets.of(*kind).is_empty());
    let weighted: Vec<_> =
        possible.clone().flat_map(|&(kind, weight)| std::iter::repeat_n(kind, weight)).collect();
    let drawn = std::iter::repeat_with(|| weighted[rng.usize(..weighted.len())]);
    let mut kinds: Vec<_> = possible.map(|&(kind, _)| kind).chain(drawn).take(count).collect();
    rng.shuffle(&mut kinds);

    let mut at = Duration::ZERO;
    let mut busy_until = HashMap::new();
    let plan = |kind| {
        let gap = MEAN_GAP.mul_f64(2.0 * rng.f64());
        at += gap;
        let is_long = match kind {
            Harm::Pause | Harm::StallLink | Harm::KillCollector | Harm::StallSimulated => true,
            Harm::KillHubApiServer | Harm::KillClusterApiServer | Harm::CompactEtcd => false,
            _ => rng.u8(..4) == 0,
        };
        let lasts = BRIEF.mul_f64(rng.f64()) + if is_long { PAST_THE_LEASE } else { Duration::ZERO };
        let mut choices: Vec<_> =
            targets.of(kind).into_iter().map(|target| Fault { gap, harm: kind, target, lasts }).collect();
        rng.shuffle(&mut choices);
        if rng.u8(..3) == 0 {
            // Fan-out and the broker write and delete most works, so even a short run must reach them.
            choices.sort_by_key(|fault| !["fanout", "broker"].iter().any(|prefix| fault.target.starts_with(prefix)));
        }
        let free_from = |fault: &Fault| busy_until.get(&fault.subject()).map_or(at, |&until| at.max(until));
        let fault = choices.into_iter().min_by_key(free_from).unwrap();
        busy_until.insert(fault.subject(), at + lasts + RECOVERY);
        fault
    };
    kinds.into_iter().map(plan).collect()
}

#[test]
fn a_seed_gives_the_same_faults_and_every_harm() {
    let names = || vec!["a".to_owned(), "b".to_owned()];
    let targets = Targets {
        processes: names(),
        links: names(),
        clusters: names(),
        simulated: names(),
        placements: names(),
    };
    let faults = |seed| round(&mut Rng::with_seed(seed), 18, &targets);
    assert_eq!(faults(1), faults(1));
    assert_ne!(faults(1), faults(2));
    assert!(WEIGHTS.iter().all(|(kind, _)| faults(3).iter().any(|fault| fault.harm == *kind)));
}
