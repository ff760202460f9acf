//! The URLs that an OCI source may have.

use http::uri::Authority;

/// `oci://REGISTRY/REPOSITORY[:TAG][@DIGEST]`, taken apart.
#[derive(Debug)]
pub(super) struct OciReference {
    /// The host that has the API, and any port.
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<String>,
}

impl OciReference {
    /// The error does not quote the URL, which may hold a password.
    pub(super) fn parse(url: &str) -> Result<Self, String> {
        Self::try_parse(url).ok_or_else(|| {
            "the URL must be like oci://example.com/charts/shop, in lower case, and may end in :TAG or @DIGEST".to_owned()
        })
    }

    fn try_parse(url: &str) -> Option<Self> {
        let (registry, rest) = url.strip_prefix("oci://")?.trim_end_matches('/').split_once('/')?;
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
        let (repository, tag) = rest.split_once(':').map_or((rest, None), |(rest, tag)| (rest, Some(tag)));
        let is_word = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._+".contains(c))
        };
        let is_valid = registry.parse::<Authority>().is_ok()
            && !registry.contains('@')
            && repository.split('/').all(is_word)
            && !repository.contains(char::is_uppercase)
            && tag.is_none_or(is_word)
            && digest.is_none_or(is_digest);
        is_valid.then(|| Self {
            registry: if registry == "docker.io" { "registry-1.docker.io" } else { registry }
                .to_ascii_lowercase(),
            repository: repository.to_owned(),
            tag: tag.map(|tag| tag.replace('+', "_")),
            digest: digest.map(str::to_owned),
        })
    }
}

pub(super) fn is_digest(text: &str) -> bool {
    let digits = text.strip_prefix("sha256:").unwrap_or_default();
    digits.len() == 64 && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_repository_and_nothing_else_of_the_registry() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let full = OciReference::parse(&format!("oci://[::1]:5000/a/shop:1.0+b@{digest}")).unwrap();
        assert_eq!(
            [full.registry, full.repository, full.tag.unwrap(), full.digest.unwrap()],
            ["[::1]:5000", "a/shop", "1.0_b", &digest]
        );
        for url in [
            "example.com/shop",
            "oci://example.com",
            "oci://a:b@example.com/shop",
            "oci://example.com/../shop",
            "oci://example.com/shop?a",
            "oci://example.com/shop@1.0",
        ] {
            OciReference::parse(url).unwrap_err();
        }
    }
}
