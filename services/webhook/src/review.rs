//! Parses an AdmissionReview, and builds the response.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::work::FieldError;

/// `Ok` admits the object, and holds the mutated object if there is a change. `Err` names the field that is wrong.
pub(crate) type AdmissionResult = Result<Option<Value>, FieldError>;

/// The `request` of an AdmissionReview.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AdmissionRequest {
    uid: String,
    /// Empty for a cluster-scoped kind.
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub user_info: UserInfo,
    /// Null on deletion.
    #[serde(default)]
    pub object: Value,
    /// Null on creation.
    #[serde(default)]
    pub old_object: Value,
    /// The CreateOptions or UpdateOptions.
    #[serde(default)]
    pub options: Value,
}

impl AdmissionRequest {
    pub(crate) fn parse(body: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Envelope {
            request: AdmissionRequest,
        }
        serde_json::from_slice(body).map(|envelope: Envelope| envelope.request)
    }

    /// The object that is written or deleted.
    pub(crate) fn subject(&self) -> &Value {
        if self.object.is_null() { &self.old_object } else { &self.object }
    }

    /// A rejection has the same form as the API server's own, so clients can tell which field it is about.
    pub(crate) fn to_response(&self, result: AdmissionResult) -> Value {
        let mut response = json!({"uid": self.uid, "allowed": result.is_ok()});
        match result {
            Ok(None) => {}
            Ok(Some(changed)) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] =
                    BASE64_STANDARD.encode(json_patch::diff(&self.object, &changed).to_string()).into();
            }
            Err(FieldError { field, problem }) => {
                let cause = json!({"reason": "FieldValueInvalid", "field": field, "message": problem});
                response["status"] = json!({
                    "code": 422,
                    "reason": "Invalid",
                    "message": format!("{field}: {problem}"),
                    "details": {"kind": self.subject()["kind"], "name": self.subject()["metadata"]["name"],
                        "causes": [cause]},
                });
            }
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
