//! Encrypts stored credentials with AES-256-GCM.
//!
//! A sealed value is a version byte, a random nonce, then the ciphertext of its JSON. It is bound to its owner's id,
//! so it cannot be copied to another tenant's row.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hmac;
use base64::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::StoreError;
use crate::config::{Digest, hex};

const VERSION: u8 = 1;

/// The primary key seals values and derives secrets. Every key is tried when opening, so that keys
/// can be rotated one replica at a time.
pub struct Cipher {
    primary: Key,
    others: Vec<Key>,
}

struct Key {
    sealing: RandomizedNonceKey,
    deriving: hmac::Key,
}

impl Key {
    fn new(text: &str) -> Option<Self> {
        let key = BASE64_STANDARD.decode(text.trim()).ok()?;
        Some(Self {
            sealing: RandomizedNonceKey::new(&AES_256_GCM, &key).ok()?,
            deriving: hmac::Key::new(hmac::HMAC_SHA256, &key),
        })
    }

    fn derive(&self, purpose: &str) -> String {
        hex(hmac::sign(&self.deriving, purpose.as_bytes()).as_ref())
    }

    fn open<T: DeserializeOwned>(&self, owner: Uuid, sealed: &[u8]) -> Option<T> {
        serde_json::from_slice(&self.decrypt(owner, sealed)?).ok()
    }

    fn decrypt(&self, owner: Uuid, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, data) = sealed
            .strip_prefix(&[VERSION])?
            .split_first_chunk::<NONCE_LEN>()?;
        let mut data = data.to_vec();
        let plaintext = self
            .sealing
            .open_in_place(Nonce::from(nonce), Aad::from(owner), &mut data)
            .ok()?;
        let len = plaintext.len();
        data.truncate(len);
        Some(data)
    }
}

impl Cipher {
    /// Parses keys of 32 bytes in base64, separated by commas or line breaks. The first is the
    /// primary key. Returns `None` if there is no key, or if any is malformed.
    pub fn new(keys: &str) -> Option<Self> {
        let mut encoded = keys.split([',', '\n']).filter(|key| !key.trim().is_empty());
        let primary = Key::new(encoded.next()?)?;
        let others = encoded.map(Key::new).collect::<Option<_>>()?;
        Some(Self { primary, others })
    }

    fn keys(&self) -> impl Iterator<Item = &Key> {
        std::iter::once(&self.primary).chain(&self.others)
    }

    /// Derives a secret from `purpose`. Every replica derives the same one, and nobody can without
    /// the key.
    pub fn derive(&self, purpose: &str) -> String {
        self.primary.derive(purpose)
    }

    /// Whether any of the keys derives `secret` from `purpose`. Digests are compared, so the timing
    /// reveals nothing about the secret.
    pub fn derives(&self, purpose: &str, secret: &str) -> bool {
        self.keys()
            .any(|key| Digest::of(key.derive(purpose)) == Digest::of(secret))
    }

    pub fn seal(&self, owner: Uuid, value: &impl Serialize) -> Vec<u8> {
        let mut data = Vec::new();
        crate::json::write(&mut data, value);
        #[expect(clippy::expect_used, reason = "it fails only past 64 GB")]
        let nonce = self
            .primary
            .sealing
            .seal_in_place_append_tag(Aad::from(owner), &mut data)
            .expect("a sealed value");
        [&[VERSION][..], nonce.as_ref(), &data].concat()
    }

    pub fn open<T: DeserializeOwned>(&self, owner: Uuid, sealed: &[u8]) -> Result<T, StoreError> {
        let value = self.keys().find_map(|key| key.open(owner, sealed));
        value.ok_or_else(|| {
            StoreError::Unreadable("a credential does not decrypt with this secret key".into())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_for_its_owner_and_key() {
        let cipher = |byte: u8| Cipher::new(&BASE64_STANDARD.encode([byte; 32])).unwrap();
        let owner = Uuid::from_u128(1);
        let other = Uuid::from_u128(2);
        let sealed = cipher(1).seal(owner, &"value");
        assert_eq!(cipher(1).open::<String>(owner, &sealed).unwrap(), "value");
        assert!(cipher(1).open::<String>(other, &sealed).is_err());
        assert!(cipher(2).open::<String>(owner, &sealed).is_err());
        assert!(Cipher::new("c2hvcnQ=").is_none());
    }
}
