use std::sync::OnceLock;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use windrose_cloudevents::resync::{KnownVersion, SpecResync};
use windrose_cloudevents::work::derived_uid;

use super::*;
use crate::source::{ObjectVersion, SourceObject};
use crate::subscriptions::Subscriptions;

/// Works are written like `a2`: a name and a generation, then `-` if terminating, `?` if not deliverable
/// or `~` if its status is missing. A capital letter is a planned work.
fn parse_works(text: &str) -> Vec<Arc<SourceObject>> {
    let desired = |word: &str| {
        let name = &word[..1];
        let version = word[1..2].parse().unwrap();
        let deleting = word.ends_with('-');
        let uid = uid_of(name);
        let presence = if deleting { WorkPresence::Terminating } else { WorkPresence::Live };
        let work = Delivery {
            presence,
            spec: Some(Arc::default()),
            ..Delivery::vanished(&uid, Some(name), version)
        };
        Arc::new(SourceObject {
            name: name.into(),
            change_hash: version.unsigned_abs(),
            is_deliverable: !word.contains('?'),
            lacks_status: word.ends_with('~'),
            bundle: None,
            payload: match uid == name {
                true => Payload::Work(work.into()),
                false => Payload::Planned(Box::new(move || Ok(work.clone()))),
            },
            version: ObjectVersion { uid: uid.into(), number: version, deleting },
        })
    };
    text.split_whitespace().map(desired).collect()
}

fn uid_of(name: &str) -> String {
    if name.contains(char::is_uppercase) { derived_uid("s", "c", name) } else { name.to_owned() }
}

fn name_of(uid: &str) -> &str {
    ["A", "B"].into_iter().find(|name| uid_of(name) == uid).unwrap_or(uid)
}

#[derive(Default)]
struct FakeSource {
    cached: Mutex<&'static str>,
    /// What a live read returns. `None` while the API server is unreachable.
    live: Mutex<Option<&'static str>>,
    /// How long a live read takes.
    latency: Mutex<Duration>,
    reads: Mutex<usize>,
    prepared: Mutex<Vec<Arc<str>>>,
    planned: OnceLock<Box<Self>>,
}

impl Source for FakeSource {
    fn list_cached(&self, _: &str) -> Vec<Arc<SourceObject>> {
        parse_works(&self.cached.lock())
    }

    fn list_live<'a>(&'a self, _: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<ObjectVersion>>> {
        let versions = self
            .live
            .lock()
            .map(|text| parse_works(text).iter().map(|desired| desired.version.clone()).collect());
        *self.reads.lock() += 1;
        let read = sleep(*self.latency.lock());
        Box::pin(async {
            read.await;
            versions.ok_or_else(|| anyhow::anyhow!("out of reach"))
        })
    }

    fn planned(&self) -> Option<&dyn Source> {
        Some(&**self.planned.get()?)
    }

    fn prepare(&self, _: &str, desired: &SourceObject) {
        self.prepared.lock().push(desired.name.clone());
    }
}

/// A feed, with its fake source and its subscriptions.
struct Fixture(Arc<FakeSource>, Feed, Arc<Subscriptions>);

impl Fixture {
    fn new(cached: &'static str, live: Option<&'static str>) -> Self {
        let fake = Arc::new(FakeSource { cached: cached.into(), live: live.into(), ..FakeSource::default() });
        let subscriptions = Arc::<Subscriptions>::default();
        let guard = subscriptions.open("c", DataType::Works, None);
        Self(fake.clone(), Feed::new(Some(fake), "kube", guard), subscriptions)
    }

    async fn resync(&mut self, agent_has: &str, is_windrose: bool) -> String {
        let agent_has = parse_works(agent_has)
            .into_iter()
            .map(|desired| KnownVersion::new(&*desired.version.uid, desired.version.number));
        self.1.subscription().resync(SpecResync {
            known: agent_has.collect(),
            request_id: is_windrose.then(String::new),
            confirm: false,
        });
        self.drain().await
    }

    async fn change(&mut self, cached: &'static str, live: Option<&'static str>) -> String {
        (*self.0.cached.lock(), *self.0.live.lock()) = (cached, live);
        self.1.subscription().changed.notify_one();
        self.drain().await
    }

    /// What is sent within a minute. `!` marks a work that has vanished, and `~` one whose status is asked.
    async fn drain(&mut self) -> String {
        let mut words = Vec::new();
        while let Ok(event) = timeout(Duration::from_secs(60), self.1.next()).await {
            words.push(match Delivery::of(&event) {
                _ if event.kind.action == Action::ResyncEnd => "end".to_owned(),
                _ if event.kind.action == Action::Resync => {
                    let request: StatusResync = event.data().unwrap();
                    let is_asked = |name: &&str| request.asks_for(&uid_of(name), || "hash".to_owned());
                    ["a", "A", "B"].into_iter().filter(is_asked).collect::<String>() + "~"
                }
                Ok(Delivery { uid, generation, presence: WorkPresence::Live, .. }) => {
                    format!("{}{generation}", name_of(&uid))
                }
                Ok(Delivery { uid, generation, presence: WorkPresence::Terminating, .. }) => {
                    format!("{}{generation}-", name_of(&uid))
                }
                other => format!("{}!", name_of(&other.unwrap().uid)),
            });
        }
        words.join(" ")
    }
}

#[tokio::test(start_paused = true)]
async fn a_resync_brings_what_is_terminating_unlisted_newer_or_gone() {
    let all = "a1 b2 c2- d1 e1";
    assert_eq!(Fixture::new(all, Some(all)).resync("a1 b1 c2 e0 f1", true).await, "f! b2 c2- d1 e1 end");
    assert_eq!(Fixture::new(all, Some(all)).resync("a1 b2 c2 d1 e1", false).await, "c2-");
}

#[tokio::test(start_paused = true)]
async fn a_resync_brings_a_change_of_labels_that_was_lost() {
    let mut fixture = Fixture::new("a1 b1", None);
    let listed = |uid, hash| KnownVersion { change_hash: Some(hash), ..KnownVersion::new(uid, 1) };
    fixture.1.subscription().resync(SpecResync::new(vec![listed("a", 1), listed("b", 7)], false));
    assert_eq!(fixture.drain().await, "b1 end");
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_only_waits_for_another_finalizer_is_not_sent_at_each_resync() {
    let mut fixture = Fixture::new("a1 b2?-", None);
    assert_eq!(fixture.resync("a1", true).await, "end");
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_only_reconnects_costs_no_read() {
    assert_eq!(Fixture::new("a1 b2", None).resync("a1 b1", true).await, "b2 end");
}

#[tokio::test(start_paused = true)]
async fn a_stale_replica_says_nothing_until_it_has_caught_up() {
    for (cached, agent_has, live, at_last) in [
        // It has not seen the work yet, has an older spec of it, or still has its predecessor.
        ("", "a1", "a1", "end"),
        ("a1", "a0", "a2", "a2 end"),
        ("a1", "", "a2", "a2 end"),
        ("a2-", "b0", "b1", "b1 end"),
    ] {
        let mut fixture = Fixture::new(cached, Some(live));
        assert_eq!(fixture.resync(agent_has, true).await, "", "{cached}");
        assert_eq!(fixture.change(live, Some(live)).await, at_last);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deleted_while_the_store_is_out_of_reach() {
    let mut fixture = Fixture::new("a1 b1", None);
    assert_eq!(fixture.change("a2-", None).await, "");
    assert_eq!(fixture.change("a2-", Some("a2-")).await, "b! a2-");
    assert_eq!(fixture.change("", None).await, "", "the agent knows already");
}

#[tokio::test(start_paused = true)]
async fn a_check_goes_on_through_heartbeats_and_while_its_reader_stalls() {
    let mut fixture = Fixture::new("a1", None);
    *fixture.0.latency.lock() = Duration::from_secs(150);
    assert_eq!(fixture.change("a2-", Some("a2-")).await, "");
    sleep(Duration::from_secs(60)).await;
    assert_eq!(fixture.drain().await, "a2-");
}

#[tokio::test(start_paused = true)]
async fn a_check_does_not_lead_to_another() {
    let works = ["", "a0", "a1", "a2", "a1?", "a2-", "A1", "A1?", "A2-", "A1~"];
    for (offered, agent_has) in works
        .into_iter()
        .flat_map(|offered| ["", "a0", "a2", "A0", "A2"].map(|agent_has| (offered, agent_has)))
    {
        let mut fixture = Fixture::new(offered, Some(offered));
        *fixture.0.latency.lock() = Duration::from_secs(1);
        fixture.resync(agent_has, true).await;
        assert!(*fixture.0.reads.lock() <= 1, "{offered} for an agent with {agent_has}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_withheld_work_that_may_be_stale_is_checked_before_it_is_sent() {
    let mut fixture = Fixture::new("A1?", Some("A1?"));
    *fixture.0.latency.lock() = Duration::from_secs(1);
    assert_eq!(fixture.resync("A0", true).await, "end");
    assert_eq!(fixture.change("A1", None).await, "");
    assert_eq!(fixture.change("A1", Some("A1")).await, "A1");
}

#[tokio::test(start_paused = true)]
async fn a_work_is_prepared_before_it_is_sent_and_versions_in_between_are_skipped() {
    let mut fixture = Fixture::new("", None);
    assert_eq!(
        (fixture.change("a1?", None).await, fixture.0.prepared.lock().concat()),
        (String::new(), "a".into())
    );
    assert_eq!(fixture.change("a3", None).await, "a3");
    assert_eq!(fixture.change("a5-", Some("a5-")).await, "a4 a5-", "its last spec may orphan the objects");
}

#[tokio::test(start_paused = true)]
async fn only_our_agent_hears_that_a_planned_work_is_lost() {
    for (is_windrose, on_resync, on_loss) in [(true, "B! end", "A!"), (false, "", "")] {
        let mut fixture = Fixture::new("A1", Some("A1"));
        assert_eq!(fixture.resync("A1 B1", is_windrose).await, on_resync);
        assert_eq!(fixture.change("", Some("")).await, on_loss);
    }
}

#[tokio::test(start_paused = true)]
async fn our_agent_drops_a_work_that_the_store_has_turned_back_and_gets_it_anew() {
    for (is_windrose, expected) in [(true, "a! a1 end"), (false, "")] {
        assert_eq!(Fixture::new("a1", Some("a1")).resync("a2", is_windrose).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_status_that_is_missing_or_ahead_is_asked_for_once() {
    let all = "a1 A1~ B1";
    let mut fixture = Fixture::new(all, Some(all));
    assert_eq!(fixture.resync("a1 A1 B2", true).await, "AB~ end");
    assert_eq!(fixture.resync("a1 A1 B2", true).await, "end");
    assert_eq!(fixture.change("a1 A2~ B1", None).await, "A2", "a report on what is sent comes unasked");
    for asked in ["A~", ""] {
        fixture.2.request_status("c");
        assert_eq!(fixture.drain().await, asked);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_is_checked_against_the_plan_alone() {
    let mut fixture = Fixture::new("a1 A1", None);
    fixture.0.planned.get_or_init(|| FakeSource { cached: "A2-".into(), ..FakeSource::default() }.into());
    assert_eq!(fixture.change("a1 A2-", None).await, "");
    *fixture.0.planned.get().unwrap().live.lock() = Some("A2-");
    assert_eq!(fixture.drain().await, "A2-");
    assert_eq!(fixture.change("a2- A2-", None).await, "");
}

#[tokio::test(start_paused = true)]
async fn the_removal_of_a_cluster_is_sent() {
    let fake = Arc::new(FakeSource { cached: "a1".into(), live: Some("").into(), ..FakeSource::default() });
    let guard = Arc::<Subscriptions>::default().open("c", DataType::Clusters, None);
    let mut feed = Feed::new(Some(fake.clone()), "kube", guard);
    *fake.cached.lock() = "";
    feed.subscription().changed.notify_one();
    let event = feed.next().await;
    assert_eq!((event.kind, event.resource_id()), (DataType::Clusters.spec(Action::Delete), Ok("a")));
    assert!(object::is_removal(&event));
}
