//! Which of an agent's reports have arrived, and so which events the external server has lost. No I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use windrose_cloudevents::resync::{KnownVersion, SpecResync, StatusResync};
use windrose_cloudevents::work::{StatusReport, status_hash};

use crate::source::SourceObject;

/// The latest report on each of a cluster's works, since the connection began.
#[derive(Default)]
pub(super) struct ReceivedReports {
    by_uid: HashMap<String, ReceivedReport>,
    has_heard_agent: bool,
}

struct ReceivedReport {
    generation: i64,
    sequence: i64,
    status_hash: String,
}

impl ReceivedReports {
    pub(super) fn add(&mut self, StatusReport { uid, generation, sequence, status, .. }: &StatusReport) {
        self.has_heard_agent = true;
        let report =
            ReceivedReport { generation: *generation, sequence: *sequence, status_hash: status_hash(status) };
        self.by_uid.insert(uid.clone(), report);
    }

    pub(super) fn has_heard_agent(&self) -> bool {
        self.has_heard_agent
    }

    /// Forgets the reports that are being asked for again, since the request may be lost too.
    pub(super) fn forget(&mut self, request: &StatusResync) {
        for uid in request.uids() {
            self.by_uid.remove(uid);
        }
    }

    /// Forgets the reports on works that are gone.
    pub(super) fn retain(&mut self, works: &[Arc<SourceObject>]) {
        let uids: HashSet<_> = works.iter().map(|desired| &*desired.version.uid).collect();
        self.by_uid.retain(|uid, _| uids.contains(uid.as_str()));
    }

    /// Takes note of an agent's request. Returns the request for the reports on `ours` that it lists as sent, and that
    /// have not arrived.
    pub(super) fn lost(&mut self, request: &SpecResync, ours: &HashSet<&str>) -> Option<StatusResync> {
        self.has_heard_agent = true;
        let lost = request.known.iter().filter(|listed| {
            let arrived = self.by_uid.get(&listed.id).map(|report| report.sequence);
            ours.contains(listed.id.as_str()) && listed.last_report > arrived
        });
        non_empty(StatusResync::for_works(lost.map(|listed| listed.id.clone())))
    }

    /// The request for the works whose current generation the agent has not reported on.
    pub(super) fn unreported(&self, works: &[Arc<SourceObject>]) -> Option<StatusResync> {
        let versions = works.iter().filter(|desired| desired.is_deliverable).map(|desired| &desired.version);
        let unreported = versions.filter(|version| {
            self.by_uid.get(&*version.uid).is_none_or(|report| report.generation < version.number)
        });
        non_empty(StatusResync::for_works(unreported.map(|version| version.uid.to_string())))
    }

    /// The request that the agent would make if it had what it has reported on.
    pub(super) fn as_spec_resync(&self) -> SpecResync {
        let known = self.by_uid.iter().map(|(uid, report)| KnownVersion::new(uid, report.generation));
        SpecResync { known: known.collect(), ..SpecResync::default() }
    }

    /// The request for each status that has changed since it last arrived.
    pub(super) fn as_status_resync(&self) -> Option<StatusResync> {
        non_empty(StatusResync::new(
            self.by_uid.iter().map(|(uid, report)| (uid.clone(), report.status_hash.clone())),
        ))
    }
}

/// An empty list would ask for every status.
fn non_empty(request: StatusResync) -> Option<StatusResync> {
    let is_empty = request.uids().next().is_none();
    (!is_empty).then_some(request)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_reports_that_were_sent_and_have_not_arrived_are_asked_for() {
        let mut received = ReceivedReports::default();
        for uid in ["current", "behind"] {
            let (metadata, status, source) = Default::default();
            received.add(&StatusReport {
                uid: uid.into(),
                generation: 1,
                metadata,
                source,
                sequence: 5,
                status,
            });
        }
        let listed = [
            ("current", Some(5)),
            ("behind", Some(6)),
            ("missing", Some(1)),
            ("unsent", None),
            ("theirs", Some(1)),
        ];
        let known =
            listed.map(|(uid, last_report)| KnownVersion { last_report, ..KnownVersion::new(uid, 1) });
        let ours = ["current", "behind", "missing", "unsent"].into();
        let lost = received.lost(&SpecResync::new(known.to_vec(), false), &ours).unwrap();
        assert_eq!(Vec::from_iter(lost.uids()), ["behind", "missing"]);
        assert_eq!(received.lost(&SpecResync::new(known[..1].to_vec(), false), &ours), None);
    }
}
