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
pub(super) enum FaultKind {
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
const WEIGHTS: [(FaultKind, usize); 17] = [
    (FaultKind::MisspellLabel, 40),
    (FaultKind::MisspellSelector, 30),
    (FaultKind::DeletePlacement, 20),
    (FaultKind::DeleteBinding, 15),
    (FaultKind::DeleteSet, 15),
    (FaultKind::DeleteClusterNamespace, 5),
    (FaultKind::Kill, 28),
    (FaultKind::Terminate, 14),
    (FaultKind::Pause, 14),
    (FaultKind::CutLink, 20),
    (FaultKind::StallLink, 9),
    (FaultKind::KillHubApiServer, 3),
    (FaultKind::KillClusterApiServer, 1),
    (FaultKind::CompactEtcd, 8),
    (FaultKind::KillCollector, 3),
    (FaultKind::KillSimulated, 8),
    (FaultKind::StallSimulated, 4),
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fault {
    /// The time since the previous fault began.
    pub gap: Duration,
    pub kind: FaultKind,
    pub target: String,
    pub duration: Duration,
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
    fn of(&self, kind: FaultKind) -> Vec<String> {
        match kind {
            FaultKind::Kill | FaultKind::Terminate | FaultKind::Pause => self.processes.clone(),
            FaultKind::CutLink | FaultKind::StallLink => self.links.clone(),
            FaultKind::KillClusterApiServer => self.clusters.clone(),
            FaultKind::KillSimulated | FaultKind::StallSimulated => self.simulated.clone(),
            FaultKind::KillHubApiServer => vec!["hub".to_owned()],
            FaultKind::CompactEtcd => vec!["etcd".to_owned()],
            FaultKind::KillCollector => vec!["jaeger".to_owned()],
            _ if self.placements.is_empty() => Vec::new(),
            FaultKind::MisspellLabel | FaultKind::DeleteClusterNamespace => self.clusters.clone(),
            FaultKind::MisspellSelector | FaultKind::DeletePlacement => self.placements.clone(),
            FaultKind::DeleteBinding | FaultKind::DeleteSet => vec!["sandbox".to_owned()],
        }
    }
}

impl Fault {
    /// Faults with the same key run one after another. A replica and its proxy have different keys.
    pub(super) fn exclusion_key(&self) -> (bool, String) {
        (matches!(self.kind, FaultKind::CutLink | FaultKind::StallLink), self.target.clone())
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
            FaultKind::Pause
            | FaultKind::StallLink
            | FaultKind::KillCollector
            | FaultKind::StallSimulated => true,
            FaultKind::KillHubApiServer | FaultKind::KillClusterApiServer | FaultKind::CompactEtcd => false,
            _ => rng.u8(..4) == 0,
        };
        let lasts = BRIEF.mul_f64(rng.f64()) + if is_long { PAST_THE_LEASE } else { Duration::ZERO };
        let mut choices: Vec<_> =
            targets.of(kind).into_iter().map(|target| Fault { gap, kind, target, duration: lasts }).collect();
        rng.shuffle(&mut choices);
        if rng.u8(..3) == 0 {
            // Fan-out and the broker write and delete most works, so even a short run must reach them.
            choices.sort_by_key(|fault| {
                !["fanout", "broker"].iter().any(|prefix| fault.target.starts_with(prefix))
            });
        }
        let free_from =
            |fault: &Fault| busy_until.get(&fault.exclusion_key()).map_or(at, |&until| at.max(until));
        let fault = choices.into_iter().min_by_key(free_from).unwrap();
        busy_until.insert(fault.exclusion_key(), at + lasts + RECOVERY);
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
    assert!(WEIGHTS.iter().all(|(kind, _)| faults(3).iter().any(|fault| fault.kind == *kind)));
}
