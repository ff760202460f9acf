//! Status conditions, in the shape that Kubernetes uses everywhere.

use std::ops::Deref;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The API server refuses a status whose message is longer than this.
const MAX_MESSAGE_BYTES: usize = 32_768;

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect, in CamelCase.
    #[schemars(length(max = 316))]
    pub r#type: String,
    /// Whether the aspect holds.
    pub status: ConditionStatus,
    /// Why, as one CamelCase word for programs.
    #[schemars(length(min = 1, max = 1024))]
    pub reason: String,
    /// Why, as text for people.
    #[schemars(length(max = MAX_MESSAGE_BYTES))]
    pub message: String,
    /// The metadata.generation that this was worked out for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub observed_generation: Option<i64>,
    /// When the status last changed.
    #[schemars(with = "Time")]
    #[serde(serialize_with = "whole_seconds")]
    pub last_transition_time: Timestamp,
}

fn whole_seconds<S: serde::Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    Time(*time).serialize(serializer)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

impl From<bool> for ConditionStatus {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

impl Condition {
    /// A condition that gets its transition time from [`Conditions::set`]. A message too long to
    /// store is cut.
    pub fn new(
        r#type: impl Into<String>,
        status: impl Into<ConditionStatus>,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self {
            r#type: r#type.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: None,
            last_transition_time: Timestamp::UNIX_EPOCH,
        }
    }

    #[must_use]
    pub fn observed(self, generation: i64) -> Self {
        Self { observed_generation: Some(generation), ..self }
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }

    pub fn is_false(&self) -> bool {
        self.status == ConditionStatus::False
    }
}

/// What is known about the object, one entry for each aspect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn get(&self, r#type: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == r#type)
    }

    /// The condition, if it was observed at this generation.
    pub fn current(&self, r#type: &str, generation: i64) -> Option<&Condition> {
        self.get(r#type).filter(|condition| condition.observed_generation == Some(generation))
    }

    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(Condition::is_true)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds or replaces a condition. The transition time moves only when the status does, so
    /// setting the same condition twice changes nothing.
    pub fn set(&mut self, mut condition: Condition, now: Timestamp) {
        condition.last_transition_time = Timestamp::from_second(now.as_second()).unwrap_or(now);
        match self.0.iter_mut().find(|old| old.r#type == condition.r#type) {
            Some(old) => {
                if old.status == condition.status {
                    condition.last_transition_time = old.last_transition_time;
                }
                *old = condition;
            }
            None => self.0.push(condition),
        }
    }

    pub fn retain(&mut self, keep: impl FnMut(&Condition) -> bool) {
        self.0.retain(keep);
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Condition> {
        self.0.iter_mut()
    }
}

impl Deref for Conditions {
    type Target = [Condition];

    fn deref(&self) -> &[Condition] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn the_transition_time_follows_the_status_alone() {
        let mut conditions = Conditions::default();
        conditions.set(Condition::new("Ready", true, "Up", ""), at(1));
        conditions.set(Condition::new("Ready", true, "StillUp", ""), at(2));
        assert_eq!((conditions[0].reason.as_str(), conditions[0].last_transition_time), ("StillUp", at(1)));
        conditions.set(Condition::new("Ready", false, "Down", ""), at(3));
        assert_eq!((conditions.len(), conditions[0].last_transition_time), (1, at(3)));
    }

    #[test]
    fn what_is_stored_reads_back_equal() {
        let mut conditions = Conditions::default();
        conditions.set(Condition::new("Ready", true, "Up", "").observed(2), Timestamp::new(5, 999).unwrap());
        let stored = serde_json::to_value(&conditions).unwrap();
        assert_eq!(stored[0]["lastTransitionTime"], "1970-01-01T00:00:05Z");
        assert_eq!(serde_json::from_value::<Conditions>(stored).unwrap(), conditions);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let message = Condition::new("Ready", true, "Up", "€".repeat(20_000)).message;
        assert_eq!(message.len(), MAX_MESSAGE_BYTES / 3 * 3);
    }
}
