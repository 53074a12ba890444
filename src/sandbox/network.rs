//! The network of a confined program. Its namespace has only loopback, so by itself it reaches nothing.
//!
//! To let it out, every IPv4 address is made local there. Just before the program connects to an address that the policy
//! permits, the supervisor listens at that address, and hands the listener to toolgate. So no program needs to know of a proxy.

use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::net::UnixStream;

use nix::libc;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};

use super::system_calls::Connects;
use super::{CONNECTIONS, DNS_QUERIES, descriptors};
use crate::upstream::AddressPolicy;

const LOOPBACK_INDEX: u32 = 1;

pub fn start_loopback() -> io::Result<()> {
    let up = libc::IFF_UP.cast_unsigned();
    // An `ifinfomsg`: its family and type, the interface, the flags, and which of them change.
    let link = [0, LOOPBACK_INDEX, up, up].map(u32::to_ne_bytes);
    netlink_request(libc::RTM_NEWLINK, 0, link.as_flattened())
}

pub fn open(policy: &AddressPolicy, control: &UnixStream) -> io::Result<()> {
    make_all_addresses_local()?;
    descriptors::send(
        control,
        DNS_QUERIES,
        UdpSocket::bind((Ipv4Addr::LOCALHOST, 53))?,
    )?;
    let policy = policy.clone();
    let control = control.try_clone()?;
    Connects::watch(move |address| {
        // Binding fails if there is a listener already, be it ours or the program's own.
        if policy.permits(address)
            && let Ok(listener) = TcpListener::bind(address)
        {
            let _ = descriptors::send(&control, CONNECTIONS, listener);
        }
    })
}

/// As `ip route add local 0.0.0.0/0 dev lo` does.
fn make_all_addresses_local() -> io::Result<()> {
    // An `rtmsg`: its family, two prefix lengths, the type of service, and then the table, protocol, scope and type.
    let route = [
        libc::AF_INET as u8,
        0,
        0,
        0,
        libc::RT_TABLE_LOCAL,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_HOST,
        libc::RTN_LOCAL,
    ];
    let flags = [0; 4];
    let attribute = [8, libc::RTA_OIF].map(u16::to_ne_bytes);
    let body = [
        &route[..],
        &flags,
        attribute.as_flattened(),
        &LOOPBACK_INDEX.to_ne_bytes(),
    ];
    netlink_request(libc::RTM_NEWROUTE, libc::NLM_F_CREATE, &body.concat())
}

fn netlink_request(kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<()> {
    const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();
    let len = (HEADER_LEN + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let sequence_and_port = [0; 8];
    let request = [
        &len.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        body,
    ];
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::net::send(&socket, &request.concat(), SendFlags::empty())?;
    // The acknowledgement has a negated error number after its header.
    let mut response = [[0; 4]; HEADER_LEN / 4 + 1];
    rustix::net::recv(&socket, response.as_flattened_mut(), RecvFlags::empty())?;
    match i32::from_ne_bytes(response[HEADER_LEN / 4]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
