//! Where a request goes: a scheme, a host and a port.

use std::sync::Arc;

use url::Url;

/// As a URL spells it, in lower case and with no default port, so that equal origins are equal texts.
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
        &self.0[if self.is_tls() { "https://" } else { "http://" }.len()..]
    }

    pub(super) fn address(&self) -> (&str, u16) {
        let with_port = self
            .authority()
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse().ok()?)));
        with_port.unwrap_or((self.authority(), if self.is_tls() { 443 } else { 80 }))
    }

    pub(super) fn url_of(&self, target: &str) -> String {
        [
            &*self.0,
            if target.starts_with('/') { "" } else { "/" },
            target,
        ]
        .concat()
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
