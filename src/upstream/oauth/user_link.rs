//! A user's connect link. It gives nothing to whoever cannot show that they are that user, so it is sealed and has no row.
//!
//! An application shows it for its own users: the link is bound to the browser that opens it, goes to the application as
//! a code, and comes back confirmed. The confirmed link works in that browser alone.

use base64::prelude::*;
use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::UserId;
use crate::store::Cipher;

pub(super) const LINK_LIFETIME: TimeDelta = TimeDelta::minutes(30);
/// Authenticated along with a link, so that no other sealed value passes for one.
const LINK_PURPOSE: Uuid = Uuid::from_u128(u128::from_be_bytes(*b"  connect link  "));

#[derive(Serialize, Deserialize)]
pub struct UserLink {
    pub agent: Uuid,
    pub source: Uuid,
    pub user: UserId,
    pub stage: LinkStage,
    expires_at: i64,
}

/// A browser is the random id in its cookie.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LinkStage {
    Sent,
    OpenedIn(Uuid),
    ConfirmedFor(Uuid),
}

impl UserLink {
    pub fn new(agent: Uuid, source: Uuid, user: UserId) -> Self {
        Self {
            agent,
            source,
            user,
            stage: LinkStage::Sent,
            expires_at: (Utc::now() + LINK_LIFETIME).timestamp(),
        }
    }

    /// `None` if it has expired, or toolgate has not made it.
    pub fn open(cipher: &Cipher, text: &str) -> Option<Self> {
        let sealed = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
        let link: Self = cipher.open(LINK_PURPOSE, &sealed).ok()?;
        (link.expires_at > Utc::now().timestamp()).then_some(link)
    }

    pub fn seal(&self, cipher: &Cipher) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(cipher.seal(LINK_PURPOSE, self))
    }

    pub fn url(&self, cipher: &Cipher, public_url: &str) -> String {
        link_url(public_url, &self.seal(cipher))
    }
}

pub(super) fn link_url(public_url: &str, end: &str) -> String {
    format!("{public_url}/oauth/connect/{end}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_opens_until_it_expires() {
        let cipher = Cipher::new(&BASE64_STANDARD.encode([1; 32])).unwrap();
        let mut link = UserLink::new(Uuid::nil(), Uuid::nil(), UserId(Uuid::max()));
        let opened = UserLink::open(&cipher, &link.seal(&cipher));
        assert_eq!(opened.map(|link| link.user), Some(link.user));
        link.expires_at -= LINK_LIFETIME.num_seconds();
        assert!(UserLink::open(&cipher, &link.seal(&cipher)).is_none());
    }
}
