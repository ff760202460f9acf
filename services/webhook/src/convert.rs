//! Answers a ConversionReview for the add-on kinds.

use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::addon::convert;

pub(crate) fn handle(body: &[u8]) -> serde_json::Result<Value> {
    #[derive(Deserialize)]
    struct Envelope {
        request: Request,
    }
    #[derive(Deserialize)]
    struct Request {
        uid: String,
        #[serde(rename = "desiredAPIVersion")]
        version: String,
        objects: Vec<Value>,
    }

    let Request { uid, version, objects } = serde_json::from_slice::<Envelope>(body)?.request;
    let response =
        match objects.into_iter().map(|object| convert(object, &version)).collect::<Result<Vec<_>, _>>() {
            Ok(objects) => json!({"uid": uid, "result": {"status": "Success"}, "convertedObjects": objects}),
            Err(why) => json!({"uid": uid, "result": {"status": "Failure", "message": why}}),
        };
    Ok(json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response}))
}
