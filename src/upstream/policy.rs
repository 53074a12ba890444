//! The address policy: only public addresses may be called, unless the operator allows others.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

const fn v4(a: u8, b: u8, c: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// Private, local, shared, reserved, documentation and multicast ranges.
const NOT_PUBLIC_V4: [Ipv4Net; 15] = [
    v4(0, 0, 0, 8),
    v4(10, 0, 0, 8),
    v4(100, 64, 0, 10),
    v4(127, 0, 0, 8),
    v4(169, 254, 0, 16),
    v4(172, 16, 0, 12),
    v4(192, 0, 0, 24),
    v4(192, 0, 2, 24),
    v4(192, 88, 99, 24),
    v4(192, 168, 0, 16),
    v4(198, 18, 0, 15),
    v4(198, 51, 100, 24),
    v4(203, 0, 113, 24),
    v4(224, 0, 0, 3),
    // Azure's host agent, which has a public address but is reachable only from inside Azure.
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
];
const GLOBAL_V6: Ipv6Net = v6(0x2000, 0, 3);
/// Protocol assignments (Teredo among them), documentation, and 6to4, which can wrap a private address.
const NOT_PUBLIC_V6: [Ipv6Net; 4] = [
    v6(0x2001, 0, 23),
    v6(0x2001, 0xdb8, 32),
    v6(0x2002, 0, 16),
    v6(0x3fff, 0, 20),
];
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

/// `CIDR[:PORT]`. A bare address matches only itself. An IPv6 address needs brackets before a port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Rule {
    network: IpNet,
    port: Option<u16>,
}

impl From<SocketAddr> for Rule {
    fn from(address: SocketAddr) -> Self {
        Self {
            network: address.ip().into(),
            port: Some(address.port()),
        }
    }
}

impl From<Rule> for String {
    fn from(Rule { network, port }: Rule) -> Self {
        match port {
            Some(port) => format!("[{network}]:{port}"),
            None => network.to_string(),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.contains("]:")
            && let Some(network) = parse_network(text)
        {
            return Ok(Self {
                network,
                port: None,
            });
        }
        if let Some((network, port)) = text.trim().rsplit_once(':')
            && let Some(network) = parse_network(network)
            && let Ok(port) = port.parse()
        {
            return Ok(Self {
                network,
                port: Some(port),
            });
        }
        Err("expected CIDR[:PORT], such as 10.0.0.0/8 or 127.0.0.1/32:9000".into())
    }
}

pub fn parse_network(text: &str) -> Option<IpNet> {
    let text = text.trim().replace(['[', ']'], "");
    if let Ok(network) = text.parse() {
        return Some(network);
    }
    text.parse::<IpAddr>().ok().map(IpNet::from)
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct AddressPolicy(pub Vec<Rule>);

impl AddressPolicy {
    pub fn permits(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let allows = |rule: &Rule| {
            rule.network.contains(&ip) && rule.port.is_none_or(|port| port == address.port())
        };
        is_public(ip) || self.0.iter().any(allows)
    }
}

fn is_public(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => !NOT_PUBLIC_V4.iter().any(|range| range.contains(&ip)),
        IpAddr::V6(ip) if NAT64.contains(&ip) => {
            is_public(Ipv4Addr::from_bits(ip.to_bits() as u32).into())
        }
        IpAddr::V6(ip) => {
            GLOBAL_V6.contains(&ip) && !NOT_PUBLIC_V6.iter().any(|range| range.contains(&ip))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn permits(rules: &[&str], address: &str) -> bool {
        AddressPolicy(rules.iter().map(|rule| rule.parse().unwrap()).collect())
            .permits(address.parse().unwrap())
    }

    #[test]
    fn only_public_addresses_are_permitted_by_default() {
        for public in [
            "8.8.8.8",
            "172.32.0.1",
            "100.128.0.1",
            "[2606:4700::1]",
            "[::ffff:8.8.8.8]",
            "[64:ff9b::808:808]",
        ] {
            assert!(permits(&[], &format!("{public}:443")), "{public}");
        }
        let v4 = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 169.254.169.254 172.31.0.1 192.168.0.1 224.0.0.1 255.255.255.255";
        let v6 = "[::] [::1] [fd00::1] [fe80::1] [ff02::1] [::ffff:127.0.0.1] [::10.0.0.1] [64:ff9b::a00:1] [2002:a00:1::] [2001::1]";
        for private in v4.split(' ').chain(v6.split(' ')) {
            assert!(!permits(&[], &format!("{private}:443")), "{private}");
        }
    }

    #[test]
    fn a_rule_opens_its_network_and_port_only() {
        let rules = [
            "10.0.0.0/8",
            "127.0.0.1/32:9000",
            "127.0.0.3:1",
            "[::1]:9000",
            "fd00::/8:443",
        ];
        for open in [
            "10.9.9.9:1",
            "127.0.0.1:9000",
            "[::ffff:127.0.0.1]:9000",
            "127.0.0.3:1",
            "[::1]:9000",
            "[fd00::5]:443",
        ] {
            assert!(permits(&rules, open), "{open}");
        }
        for closed in [
            "127.0.0.1:9001",
            "127.0.0.2:9000",
            "[::1]:1",
            "[fd00::5]:80",
            "192.168.0.1:1",
        ] {
            assert!(!permits(&rules, closed), "{closed}");
        }
        assert!(
            "localhost".parse::<Rule>().is_err() && "10.0.0.0/8:99999".parse::<Rule>().is_err()
        );
    }
}
