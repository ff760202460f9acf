use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::timeout;
use windrose_cloudevents::resync::Held;

use super::*;
use crate::lines::Lines;
use crate::source::Stamp;

/// Works are written like `a2`: a uid and a generation, then `-` if terminating or `?` if unclaimed.
fn offers(text: &str) -> Vec<Arc<Offer>> {
    let offer = |word: &str| {
        let (uid, version, deleting) = (&word[..1], word[1..2].parse().unwrap(), word.ends_with('-'));
        let presence = if deleting { Presence::Terminating } else { Presence::Live };
        let work = Delivery {
            presence,
            bundle: Some(Arc::default()),
            ..Delivery::vanished(uid, Some(uid), version)
        };
        Arc::new(Offer {
            name: uid.into(),
            stamp: Stamp { uid: uid.into(), version, deleting },
            revision: version.unsigned_abs(),
            is_claimed: !word.ends_with('?'),
            content: Content::Work(work.into()),
        })
    };
    text.split_whitespace().map(offer).collect()
}

#[derive(Default)]
struct Fake {
    memory: Mutex<&'static str>,
    /// `None` while it is out of reach.
    store: Mutex<Option<&'static str>>,
    claimed: Mutex<Vec<Arc<str>>>,
}

impl Source for Fake {
    fn offers(&self, _: &str) -> Vec<Arc<Offer>> {
        offers(&self.memory.lock())
    }

    fn stored<'a>(&'a self, _: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<Stamp>>> {
        let stamps = self.store.lock().map(|it| offers(it).iter().map(|it| it.stamp.clone()).collect());
        Box::pin(async { stamps.ok_or_else(|| anyhow::anyhow!("out of reach")) })
    }

    fn claim(&self, _: &str, offer: &Offer) {
        self.claimed.lock().push(offer.name.clone());
    }
}

struct Bench(Arc<Fake>, Feed);

impl Bench {
    fn new(memory: &'static str, store: Option<&'static str>) -> Self {
        let fake = Arc::new(Fake { memory: memory.into(), store: store.into(), ..Fake::default() });
        let plug = Arc::<Lines>::default().open("c", DataType::Works, None);
        Self(fake.clone(), Feed::new(Some(fake), "kube", plug))
    }

    async fn resync(&mut self, held: &str, is_ours: bool) -> String {
        let held =
            offers(held).into_iter().map(|it| Held { id: it.name.to_string(), version: it.stamp.version });
        self.1.line().resync(SpecResync {
            held: held.collect(),
            ticket: is_ours.then(String::new),
            confirm: false,
        });
        self.drain().await
    }

    async fn change(&mut self, memory: &'static str, store: Option<&'static str>) -> String {
        (*self.0.memory.lock(), *self.0.store.lock()) = (memory, store);
        self.1.line().news.notify_one();
        self.drain().await
    }

    /// What is sent within a minute. `!` marks a work that has vanished.
    async fn drain(&mut self) -> String {
        let mut words = Vec::new();
        while let Ok(event) = timeout(Duration::from_secs(60), self.1.next()).await {
            words.push(match Delivery::of(&event) {
                _ if event.kind.action == Action::ResyncEnd => "end".to_owned(),
                Ok(Delivery { uid, generation, presence: Presence::Live, .. }) => {
                    format!("{uid}{generation}")
                }
                Ok(Delivery { uid, generation, presence: Presence::Terminating, .. }) => {
                    format!("{uid}{generation}-")
                }
                other => format!("{}!", other.unwrap().uid),
            });
        }
        words.join(" ")
    }
}

#[tokio::test(start_paused = true)]
async fn a_resync_brings_what_is_terminating_unlisted_newer_or_gone() {
    let all = "a1 b2 c2- d1 e1";
    assert_eq!(Bench::new(all, Some(all)).resync("a1 b1 c2 e0 f1", true).await, "f! b2 c2- d1 e1 end");
    assert_eq!(Bench::new(all, Some(all)).resync("a1 b2 c2 d1 e1", false).await, "c2-");
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_only_reconnects_costs_no_read() {
    assert_eq!(Bench::new("a1 b2", None).resync("a1 b1", true).await, "b2 end");
}

#[tokio::test(start_paused = true)]
async fn a_stale_replica_says_nothing_until_it_has_caught_up() {
    for (memory, held, store, at_last) in [
        // It has not seen the work yet, has an older spec of it, or still has its predecessor.
        ("", "a1", "a1", "end"),
        ("a1", "a0", "a2", "a2 end"),
        ("a1", "", "a2", "a2 end"),
        ("a2-", "b0", "b1", "b1 end"),
    ] {
        let mut bench = Bench::new(memory, Some(store));
        assert_eq!(bench.resync(held, true).await, "", "{memory}");
        assert_eq!(bench.change(store, Some(store)).await, at_last);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deleted_while_the_store_is_out_of_reach() {
    let mut bench = Bench::new("a1 b1", None);
    assert_eq!(bench.change("a2-", None).await, "");
    assert_eq!(bench.change("a2-", Some("a2-")).await, "b! a2-");
    assert_eq!(bench.change("", None).await, "", "the agent knows already");
}

#[tokio::test(start_paused = true)]
async fn a_work_is_claimed_before_it_is_sent_and_versions_in_between_are_skipped() {
    let mut bench = Bench::new("", None);
    assert_eq!(
        (bench.change("a1?", None).await, bench.0.claimed.lock().concat()),
        (String::new(), "a".into())
    );
    assert_eq!(bench.change("a3", None).await, "a3");
    assert_eq!(bench.change("a5-", Some("a5-")).await, "a4 a5-", "its last spec may orphan the objects");
}
