use windrose_controller::root_cause;

use super::{TargetObject, error_message};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why a request to the cluster had no effect. The text never quotes a Secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    #[error("the object does not exist")]
    NotFound,
    #[error("the object exists")]
    AlreadyExists,
    #[error("conflict: another writer has changed the object")]
    Conflict,
    /// A 404 that does not name the object, and so is no evidence that it is gone.
    #[error("the cluster does not serve this kind")]
    KindNotServed,
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        /// An immutable field that the request tried to change.
        immutable: Option<String>,
    },
    /// The server could not be asked or could not answer. A write may have happened.
    #[error("{0}")]
    Unavailable(String),
}

impl Error {
    pub(crate) fn new(error: kube::Error, target: Option<&TargetObject>) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::Unavailable(format!("cannot reach the cluster: {}", root_cause(&error)));
        };
        let details = status.details.as_ref();
        let causes = details.map_or(&[][..], |details| &details.causes);
        let is_about = |target: &TargetObject| {
            // Creating an object in a missing namespace is a 404 too, about the namespace.
            details.is_some_and(|details| {
                details.name == *target.key.name && (details.kind != "namespaces" || !target.kind.namespaced)
            })
        };
        match status.code {
            404 if target.is_some_and(is_about) => Self::NotFound,
            404 if details.is_none_or(|details| details.name.is_empty()) => Self::KindNotServed,
            409 if status.is_already_exists() => Self::AlreadyExists,
            409 if !causes.iter().any(|cause| cause.reason == "FieldManagerConflict") => Self::Conflict,
            code => {
                let immutable = error_message::immutable_field(&status);
                let message =
                    error_message::describe(&status, target.is_some_and(|target| target.kind.is_secret()));
                match code {
                    401 | 408 | 429 | 500.. => Self::Unavailable(message),
                    _ => Self::Refused { code, message, immutable },
                }
            }
        }
    }

    pub(super) fn unreadable(error: &serde_json::Error) -> Self {
        Self::Unavailable(format!("the cluster's answer cannot be read, at byte {}", error.column()))
    }

    /// Whether the write was based on an outdated read, so that it may succeed after a new one.
    pub(crate) fn is_stale(&self) -> bool {
        matches!(self, Self::NotFound | Self::AlreadyExists | Self::Conflict)
    }

    /// Whether the same request may well succeed in a moment.
    pub(crate) fn is_transient(&self) -> bool {
        !matches!(self, Self::Refused { .. })
    }

    /// An admission or conversion webhook did not answer.
    pub(crate) fn is_webhook_failure(&self) -> bool {
        matches!(self, Self::Unavailable(message)
            if message.contains("failed calling webhook") || message.contains("conversion webhook for"))
    }

    pub(crate) fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{ConfigMap, Secret};
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::Kind;

    fn error<K: kube::Resource<DynamicType = ()>>(status: Value) -> Error {
        let target = TargetObject::new(Kind::of::<K>(true), "shop", "shop");
        Error::new(kube::Error::Api(serde_json::from_value(status).unwrap()), Some(&target))
    }

    #[test]
    fn only_a_404_that_names_the_object_means_that_it_is_gone() {
        let missing = |details| error::<ConfigMap>(json!({"code": 404, "details": details}));
        assert_eq!(missing(json!({"name": "shop", "kind": "configmaps"})), Error::NotFound);
        assert_eq!(missing(json!({})), Error::KindNotServed);
        assert_eq!(missing(json!(null)), Error::KindNotServed);
        assert!(missing(json!({"name": "shop", "kind": "namespaces"})).has_code(404));
    }

    #[test]
    fn a_conflict_between_managers_is_not_a_stale_read() {
        let conflict = |causes| error::<ConfigMap>(json!({"code": 409, "details": {"causes": causes}}));
        assert!(conflict(json!([])).is_stale());
        assert!(conflict(json!([{"reason": "FieldManagerConflict"}])).has_code(409));
    }

    #[test]
    fn the_values_of_a_secret_are_not_repeated() {
        for code in [400, 403, 422, 500] {
            let causes = json!([{"field": "data[key]", "reason": "FieldValueInvalid", "message": "hunter2"}]);
            let status = json!({"code": code, "message": "denied: hunter2", "details": {"causes": causes}});
            let text = error::<Secret>(status).to_string();
            assert!(text.contains("data[key]") && !text.contains("hunter2"), "{text}");
        }
    }
}
