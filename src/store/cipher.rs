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

const VERSION: u8 = 1;

pub struct Cipher {
    sealing: RandomizedNonceKey,
    deriving: hmac::Key,
}

impl Cipher {
    /// `key` is 32 bytes in base64.
    pub fn new(key: &str) -> Option<Self> {
        let key = BASE64_STANDARD.decode(key.trim()).ok()?;
        Some(Self {
            sealing: RandomizedNonceKey::new(&AES_256_GCM, &key).ok()?,
            deriving: hmac::Key::new(hmac::HMAC_SHA256, &key),
        })
    }

    /// A secret that every replica can work out from `purpose`, and nobody else can.
    pub fn derive(&self, purpose: &str) -> String {
        crate::config::hex(hmac::sign(&self.deriving, purpose.as_bytes()).as_ref())
    }

    pub fn seal(&self, owner: Uuid, value: &impl Serialize) -> Vec<u8> {
        let mut data = Vec::new();
        crate::json::write(&mut data, value);
        #[expect(clippy::expect_used, reason = "it fails only past 64 GB")]
        let nonce = self.sealing.seal_in_place_append_tag(Aad::from(owner), &mut data).expect("a sealed value");
        [&[VERSION][..], nonce.as_ref(), &data].concat()
    }

    pub fn open<T: DeserializeOwned>(&self, owner: Uuid, sealed: &[u8]) -> Result<T, StoreError> {
        let open = || {
            let (nonce, data) = sealed.strip_prefix(&[VERSION])?.split_first_chunk::<NONCE_LEN>()?;
            let mut data = data.to_vec();
            serde_json::from_slice(self.sealing.open_in_place(Nonce::from(nonce), Aad::from(owner), &mut data).ok()?)
                .ok()
        };
        open().ok_or_else(|| StoreError::Unreadable("a credential does not decrypt with this secret key".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_for_its_owner_and_key() {
        let cipher = |byte: u8| Cipher::new(&BASE64_STANDARD.encode([byte; 32])).unwrap();
        let (owner, other) = (Uuid::from_u128(1), Uuid::from_u128(2));
        let sealed = cipher(1).seal(owner, &"value");
        assert_eq!(cipher(1).open::<String>(owner, &sealed).unwrap(), "value");
        assert!(cipher(1).open::<String>(other, &sealed).is_err() && cipher(2).open::<String>(owner, &sealed).is_err());
        assert!(Cipher::new("c2hvcnQ=").is_none());
    }
}
