//! The name of an image.

use std::fmt;
use std::str::FromStr;

/// `[REGISTRY/]NAME[:TAG]`, completed as a kubelet completes it, so that it finds the imported image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    repository: String,
    tag: String,
}

impl Reference {
    pub(crate) fn tag(&self) -> &str {
        &self.tag
    }
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('@') {
            return Err("give a tag, not a digest: that follows from the content");
        }
        let (name, tag) =
            text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, "latest"));
        let (registry, path) = name
            .split_once('/')
            .filter(|(host, _)| host.contains(['.', ':']) || *host == "localhost")
            .unwrap_or(("docker.io", name));

        let word = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !(1..=128).contains(&tag.len()) || !tag.chars().all(word) || tag.starts_with(['.', '-']) {
            return Err("a tag has 1 to 128 letters, digits, '_', '.' or '-', and no '.' or '-' first");
        }
        if !registry.chars().all(|c| word(c) || ":[]".contains(c)) {
            return Err("a registry is a host, and perhaps a port");
        }
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let valid = |part: &str| {
            part.starts_with(plain)
                && part.ends_with(plain)
                && part.chars().all(|c| plain(c) || "._-".contains(c))
        };
        if !path.split('/').all(valid) {
            return Err("a name has lower-case letters and digits, with '.', '_', '-' or '/' between them");
        }
        let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
        Ok(Self { repository: format!("{registry}/{library}{path}"), tag: tag.to_owned() })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.repository, self.tag)
    }
}
