//! The URLs that a Git source may have.

use http::Uri;

/// A repository's URL, taken apart so that git gets one with no other reading.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct GitUrl {
    pub transport: Transport,
    /// In lower case, and without the brackets of an IPv6 address.
    pub host: String,
    pub port: u16,
    /// The argument for git.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transport {
    Https,
    Http,
    Ssh,
}

impl GitUrl {
    /// The error does not quote the URL, which may hold a password.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let usage =
            || "the URL must be like https://example.com/shop.git or git@example.com:shop.git".to_owned();
        // As for git, `user@host:path` has a path that begins at the user's home.
        let scp_like = text.split_once(':').filter(|(login, _)| login.contains('@') && !text.contains("://"));
        let uri = scp_like.map_or_else(|| text.to_owned(), |(login, path)| format!("ssh://{login}/{path}"));
        let uri: Uri = uri.parse().map_err(|_| usage())?;
        let (transport, default_port) = match uri.scheme_str() {
            Some("https") => (Transport::Https, 443),
            Some("http") => (Transport::Http, 80),
            Some("ssh") => (Transport::Ssh, 22),
            _ => return Err(usage()),
        };
        let authority = uri.authority().ok_or_else(usage)?;
        let user = authority.as_str().rsplit_once('@').map(|(user, _)| user);
        let written_host = authority.host().to_ascii_lowercase();
        let host = written_host.trim_matches(['[', ']']).to_owned();
        let is_word = |text: &str, others: &str| {
            !text.is_empty()
                && !text.starts_with('-')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        if user.is_some_and(|user| transport != Transport::Ssh || !is_word(user, "-._")) {
            return Err("the URL must hold no credentials; put them in a Secret".to_owned());
        }
        let has_bad_port = authority.port().is_none() && !authority.as_str().ends_with(authority.host());
        if !is_word(&host, "-.:") || !is_word(uri.path(), "-._~/%+@") || uri.query().is_some() || has_bad_port
        {
            return Err(usage());
        }
        let port = authority.port_u16().unwrap_or(default_port);
        let login = user.map(|user| format!("{user}@")).unwrap_or_default();
        let text = match scp_like {
            Some((_, path)) if is_word(path, "-._~/%+@") => format!("{login}{written_host}:{path}"),
            Some(_) => return Err(usage()),
            None => format!(
                "{}://{login}{written_host}:{port}{}",
                uri.scheme_str().unwrap_or_default(),
                uri.path()
            ),
        };
        Ok(Self { transport, host, port, text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_urls_with_one_reading_are_taken() {
        for (text, expected) in [
            ("https://Example.com/a/shop.git", "example.com 443 https://example.com:443/a/shop.git"),
            ("http://[::1]:3000/shop", "::1 3000 http://[::1]:3000/shop"),
            ("ssh://git@example.com:2222/~a/shop", "example.com 2222 ssh://git@example.com:2222/~a/shop"),
            ("git@example.com:a/shop.git", "example.com 22 git@example.com:a/shop.git"),
        ] {
            let url = GitUrl::parse(text).unwrap();
            assert_eq!(format!("{} {} {}", url.host, url.port, url.text), expected);
        }
        for text in [
            "",
            "/etc",
            "file:///etc",
            "ext::sh -c id",
            "git://example.com/shop",
            "example.com/shop",
            "https://hunter2@example.com/shop",
            "ssh://git:hunter2@example.com/shop",
            "ssh://-oProxyCommand=id/shop",
            "git@example.com:--upload-pack=id",
            "https://example.com:99999/shop",
            "https://example.com/shop?ref=main",
        ] {
            assert!(!GitUrl::parse(text).unwrap_err().contains("hunter2"), "{text}");
        }
    }
}
