//! Finds a visitor's address, and limits the rate of each address.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use ipnet::IpNet;
use quick_cache::sync::Cache;
use uuid::Uuid;

use crate::config::RateLimit;
use crate::http::RateLimiter;

/// Past this, the addresses that have been seen least are forgotten, and start again with a full burst.
const MAX_LIMITERS: usize = 100_000;

/// An IPv4 address, or an IPv6 network of 64 bits, since one subscriber has all of that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct VisitorAddress(pub [u8; 16]);

impl From<IpAddr> for VisitorAddress {
    fn from(address: IpAddr) -> Self {
        let network = match address.to_canonical() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64),
        };
        Self(network.octets())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Action {
    Call,
    Report,
}

/// The limit is part of it, so that an edit takes effect at once.
#[derive(PartialEq, Eq, Hash, Clone)]
struct Key {
    site: Uuid,
    address: VisitorAddress,
    action: Action,
    limit: (u64, u32),
}

/// Those of all sites and workers.
pub struct Visitors {
    trusted_proxies: Vec<IpNet>,
    limiters: Cache<Key, Arc<RateLimiter>>,
}

impl Visitors {
    pub fn new(trusted_proxies: Vec<IpNet>) -> Self {
        Self {
            trusted_proxies,
            limiters: Cache::new(MAX_LIMITERS),
        }
    }

    /// Each proxy appends the address that it was reached from. So the list is read from its end, for as long as
    /// the one who wrote the entry is trusted.
    pub fn address(&self, peer: IpAddr, headers: &HeaderMap) -> VisitorAddress {
        let lines = headers.get_all("x-forwarded-for").into_iter().rev();
        let mut entries = lines.flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b','));
        let mut address = peer.to_canonical();
        while self
            .trusted_proxies
            .iter()
            .any(|proxy| proxy.contains(&address))
            && let Some(earlier) = entries.next().and_then(parse_entry)
        {
            address = earlier.to_canonical();
        }
        address.into()
    }

    /// Takes a token, or returns the time until there is one.
    pub fn admit(
        &self,
        site: Uuid,
        address: VisitorAddress,
        action: Action,
        limit: &RateLimit,
    ) -> Result<(), Duration> {
        let key = Key {
            site,
            address,
            action,
            limit: (limit.per_second().to_bits(), limit.burst()),
        };
        let new = || Ok::<_, Duration>(Arc::new(RateLimiter::new(limit)));
        self.limiters.get_or_insert_with(&key, new)?.take()
    }
}

/// Some load balancers add the port.
fn parse_entry(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?.trim();
    let with_port = || text.parse::<SocketAddr>().ok().map(|socket| socket.ip());
    text.parse().ok().or_else(with_port)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> VisitorAddress {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn only_trusted_proxies_say_who_the_visitor_is() {
        let visitors = Visitors::new(vec!["10.0.0.0/8".parse().unwrap()]);
        for (peer, lines, expected) in [
            ("192.0.2.1", &["192.0.2.9"][..], "192.0.2.1"),
            ("10.0.0.1", &[], "10.0.0.1"),
            ("::ffff:10.0.0.1", &["192.0.2.9"], "192.0.2.9"),
            (
                "10.0.0.1",
                &["192.0.2.8, 192.0.2.9:4711 ,10.0.0.2"],
                "192.0.2.9",
            ),
            ("10.0.0.1", &["192.0.2.8", "192.0.2.9"], "192.0.2.9"),
            ("10.0.0.1", &["192.0.2.8, unknown"], "10.0.0.1"),
            ("10.0.0.1", &["[2001:db8::1]:443"], "2001:db8::2"),
        ] {
            let mut headers = HeaderMap::new();
            for line in lines {
                headers.append("x-forwarded-for", line.parse().unwrap());
            }
            assert_eq!(
                visitors.address(peer.parse().unwrap(), &headers),
                address(expected),
                "{lines:?}"
            );
        }
        assert_ne!(address("2001:db8::1"), address("2001:db8:0:1::1"));
    }

    #[test]
    fn a_flood_of_addresses_takes_bounded_memory_and_does_not_free_one_that_keeps_calling() {
        let visitors = Visitors::new(Vec::new());
        let limit: RateLimit =
            serde_json::from_str(r#"{"per_second": 0.001, "burst": 1}"#).unwrap();
        let admit = |number: u32| {
            let address = IpAddr::V4(number.into()).into();
            visitors
                .admit(Uuid::nil(), address, Action::Call, &limit)
                .is_ok()
        };
        assert!(admit(0));
        for number in 1..MAX_LIMITERS as u32 * 3 / 2 {
            assert!(admit(number));
            assert!(number % 100 != 0 || !admit(0));
        }
        assert!(visitors.limiters.len() <= MAX_LIMITERS + MAX_LIMITERS / 100);
    }
}
