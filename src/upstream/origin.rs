//! Where a request goes: a scheme, a host and a port.

use std::sync::Arc;

use url::Url;

/// `scheme://host[:port]`, in lower case and with no default port, so that equal origins are equal strings.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Origin(Arc<str>);

impl Origin {
    pub fn of(url: &Url) -> Option<Self> {
        matches!(url.scheme(), "http" | "https")
            .then(|| Self(url.origin().ascii_serialization().into()))
    }

    pub(super) fn is_tls(&self) -> bool {
        self.0.starts_with("https")
    }

    pub(super) fn authority(&self) -> &str {
        let scheme = if self.is_tls() { "https://" } else { "http://" };
        &self.0[scheme.len()..]
    }

    /// The host and the port.
    pub(super) fn address(&self) -> (&str, u16) {
        let authority = self.authority();
        if let Some((host, port)) = authority.rsplit_once(':')
            && let Ok(port) = port.parse()
        {
            return (host, port);
        }
        let default_port = if self.is_tls() { 443 } else { 80 };
        (authority, default_port)
    }

    pub(super) fn url_of(&self, target: &str) -> String {
        let separator = if target.starts_with('/') { "" } else { "/" };
        [&*self.0, separator, target].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_gives_its_host_and_its_port() {
        for (url, authority, address) in [
            (
                "https://ann:x@API.example:443/a",
                "api.example",
                ("api.example", 443),
            ),
            ("http://[::1]/", "[::1]", ("[::1]", 80)),
            ("http://[::1]:81/", "[::1]:81", ("[::1]", 81)),
        ] {
            let origin = Origin::of(&url.parse().unwrap()).unwrap();
            assert_eq!((origin.authority(), origin.address()), (authority, address));
        }
    }
}
