//! The AdmissionReview around an object.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::work::Fault;

/// The object as it should be stored, if that differs, or the field that is wrong.
pub(crate) type Verdict = Result<Option<Value>, Fault>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Review {
    uid: String,
    /// Empty for a kind that has none.
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub user_info: UserInfo,
    pub object: Value,
    /// Null on creation.
    #[serde(default)]
    pub old_object: Value,
}

impl Review {
    pub(crate) fn parse(body: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Envelope {
            request: Review,
        }
        serde_json::from_slice(body).map(|envelope: Envelope| envelope.request)
    }

    /// A refusal has the form of the API server's own, so clients can tell which field it is about.
    pub(crate) fn answer(&self, result: Verdict) -> Value {
        let mut response = json!({"uid": self.uid, "allowed": result.is_ok()});
        match result {
            Ok(None) => {}
            Ok(Some(changed)) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] =
                    BASE64_STANDARD.encode(json_patch::diff(&self.object, &changed).to_string()).into();
            }
            Err(Fault { field, problem }) => {
                let cause = json!({"reason": "FieldValueInvalid", "field": field, "message": problem});
                response["status"] = json!({
                    "code": 422,
                    "reason": "Invalid",
                    "message": format!("{field}: {problem}"),
                    "details": {"kind": self.object["kind"], "name": self.object["metadata"]["name"],
                        "causes": [cause]},
                });
            }
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
