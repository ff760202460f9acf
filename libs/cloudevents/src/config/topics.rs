//! Which MQTT topic an event goes to.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::event::ORIGINAL_SOURCE;
use crate::{Action, Event, PeerRole};

const ANY: &str = "+";

/// The MQTT topics of a configuration. Each may begin with `$share/<group>/`, and have `+` for a source or a cluster.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Topics {
    source_events: String,
    agent_events: String,
    source_broadcast: Option<String>,
    agent_broadcast: Option<String>,
}

/// The levels of a topic, after the prefix that makes a subscription a shared one.
struct Topic<'a> {
    share: &'a str,
    levels: Vec<&'a str>,
}

impl<'a> Topic<'a> {
    fn new(text: &'a str) -> Self {
        let rest = text
            .strip_prefix("$share/")
            .and_then(|shared| shared.split_once('/'))
            .map_or(text, |group_and_topic| group_and_topic.1);
        Self { share: &text[..text.len() - rest.len()], levels: rest.split('/').collect() }
    }

    /// Puts `name` at this level, if the topic has a wildcard there.
    fn fill(mut self, level: usize, name: &'a str) -> Self {
        if let Some(open) = self.levels.get_mut(level).filter(|current| **current == ANY) {
            *open = name;
        }
        self
    }

    fn level(&self, level: usize) -> &'a str {
        self.levels.get(level).copied().unwrap_or_default()
    }

    fn filter(&self) -> String {
        format!("{}{}", self.share, self.levels.join("/"))
    }

    fn name(&self) -> Result<String> {
        let name = self.levels.join("/");
        ensure!(self.levels.iter().all(|level| is_id(level)), "{name} is no topic to publish to");
        Ok(name)
    }
}

/// The levels that name the source and the cluster in a topic for events, and the sender in a broadcast.
const SOURCE: usize = 1;
const CLUSTER: usize = 3;
const SENDER: usize = 1;

impl Topics {
    pub(super) fn check(&self) -> Result<()> {
        let events = "<word>/<source>/<word>/<cluster>";
        for (key, text, shape) in [
            ("sourceEvents", Some(&self.source_events), events),
            ("agentEvents", Some(&self.agent_events), events),
            ("sourceBroadcast", self.source_broadcast.as_ref(), "<word>/<source>"),
            ("agentBroadcast", self.agent_broadcast.as_ref(), "<word>/<cluster>"),
        ] {
            let Some(Topic { levels, .. }) = text.map(|topic| Topic::new(topic)) else { continue };
            let shape = format!("{shape}/{}", key.to_lowercase());
            let fits = |(wanted, level): (&str, &&str)| match wanted {
                "<word>" => !level.is_empty() && level.bytes().all(|byte| byte.is_ascii_lowercase()),
                "<source>" | "<cluster>" => *level == ANY || is_id(level),
                last => last == *level,
            };
            let is_whole = levels.len() == shape.split('/').count();
            ensure!(is_whole && shape.split('/').zip(&levels).all(fits), "topics.{key} must be like {shape}");
        }
        Ok(())
    }

    /// The source that these topics name. `None` if they have a wildcard in its place.
    pub fn source(&self) -> Option<&str> {
        Some(Topic::new(&self.agent_events).level(SOURCE)).filter(|source| *source != ANY)
    }

    pub(crate) fn filters(&self, role: &PeerRole) -> Result<Vec<String>> {
        let (events, broadcast) = match role {
            PeerRole::Agent { cluster, .. } => {
                (Topic::new(&self.source_events).fill(CLUSTER, cluster).filter(), &self.source_broadcast)
            }
            PeerRole::Source { id, .. } => {
                ensure!(self.source() == Some(id), "topics.agentEvents must name the source {id}");
                (self.agent_events.clone(), &self.agent_broadcast)
            }
        };
        Ok([events].into_iter().chain(broadcast.clone()).collect())
    }

    pub(crate) fn destination(&self, role: &PeerRole, event: &Event) -> Result<String> {
        match role {
            PeerRole::Agent { cluster, .. } => match &self.agent_broadcast {
                Some(topic) if event.kind.action == Action::Resync => Topic::new(topic).fill(SENDER, cluster),
                _ => {
                    let source = event.text(ORIGINAL_SOURCE).unwrap_or_default();
                    Topic::new(&self.agent_events).fill(CLUSTER, cluster).fill(SOURCE, source)
                }
            },
            PeerRole::Source { id, .. } if event.cluster().is_empty() => {
                let topic = self.source_broadcast.as_ref().context("topics.sourceBroadcast is not set")?;
                Topic::new(topic).fill(SENDER, id)
            }
            PeerRole::Source { id, .. } => {
                Topic::new(&self.source_events).fill(SOURCE, id).fill(CLUSTER, event.cluster())
            }
        }
        .name()
    }

    /// The cluster in a topic that an agent has published to. The MQTT broker's access rules authenticate the topic,
    /// and nothing inside the event.
    pub(crate) fn cluster_of(topic: &str) -> &str {
        let topic = Topic::new(topic);
        topic.level(if topic.levels.len() > CLUSTER { CLUSTER } else { SENDER })
    }
}

fn is_id(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}
