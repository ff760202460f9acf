//! Checks that a push comes from someone who has a webhook's token. No I/O.

use ring::hmac;
use subtle::ConstantTimeEq;
use windrose_proto::v1::ReceivePushRequest;

/// A shorter token could be guessed.
pub(crate) const MIN_TOKEN_BYTES: usize = 16;

/// Whether the request has the token, or its body is signed with it.
pub(crate) fn is_authentic(request: &ReceivePushRequest, token: &[u8]) -> bool {
    let signature = request.signature.strip_prefix("sha256=").and_then(|digits| hex::decode(digits).ok());
    let is_signed =
        |tag: Vec<u8>| hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, token), &request.body, &tag).is_ok();
    token.len() >= MIN_TOKEN_BYTES
        && (signature.is_some_and(is_signed) || request.token.as_bytes().ct_eq(token).into())
}
