//! A client's identity, in a fixed size.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU64;

use siphasher::sip128::SipHasher24;

/// Whom a request is counted against: a user, an API key, a tenant.
///
/// A key is 16 bytes whatever it was made from, and never shows its contents.
///
/// ```
/// use tower_weir::Key;
///
/// assert_eq!(Key::new("user-42"), Key::new(b"user-42"));
/// assert_ne!(Key::new(42_u64.to_le_bytes()), Key::new("42")); // a number goes in as its bytes
/// assert_eq!(format!("{:?}", Key::new("secret")), "Key(..)");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u64; 2]);

/// Keeps keys of different origins apart, so that no text can pose as an address.
#[derive(Clone, Copy)]
enum Origin {
    Text = 0x00,
    Address = 0x20,
    Plan = 0x40,
}

impl Key {
    /// Makes a key from text or bytes of any length.
    #[inline]
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self::pack(Origin::Text, bytes.as_ref())
    }

    #[inline(always)]
    pub(crate) fn of_address(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::pack(Origin::Address, &v4.octets()),
            IpAddr::V6(v6) => match v6.octets() {
                // A masked address ends in zero, and needs no hashing.
                [prefix @ .., 0] => Self::pack(Origin::Address, &prefix),
                whole => Self::pack(Origin::Address, &whole),
            },
        }
    }

    /// The key that requests with a plan and no key of their own share.
    pub(crate) fn of_plan(plan: &super::Quota) -> Self {
        Self::pack(Origin::Plan, plan.to_string().as_bytes())
    }

    /// Up to 15 bytes are kept whole, and more are digested. The last byte says which.
    ///
    /// The names of Redis keys derive from this, so it can never change.
    #[inline]
    fn pack(origin: Origin, bytes: &[u8]) -> Self {
        let mut packed = [0; 16];
        if bytes.len() < 16 {
            packed[..bytes.len()].copy_from_slice(bytes);
        } else {
            packed = SipHasher24::new().hash(bytes).as_bytes();
        }
        let packed = u128::from_le_bytes(packed);
        let tag = origin as u64 | bytes.len().min(16) as u64;
        Self([packed as u64, (packed >> 64) as u64 & u64::MAX >> 8 | tag << 56])
    }

    /// A digest that is the same in every process.
    #[cfg(feature = "redis")]
    pub(crate) fn digest(self) -> u128 {
        let bytes = self.0.map(u64::to_le_bytes);
        u128::from_le_bytes(SipHasher24::new().hash(bytes.as_flattened()).as_bytes())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// What a limiter stores in place of a key.
pub(crate) type Fingerprint = NonZeroU64;

/// Hashes keys under a secret, because clients choose their keys and could aim at collisions.
///
/// This is Dietzfelbinger's multiply-shift scheme. Any two keys that were chosen without the secret
/// collide with a chance of 2^-64.
pub(crate) struct Fingerprinter([u128; 3]);

impl Fingerprinter {
    pub(crate) fn new() -> Self {
        let random = RandomState::new();
        Self([0, 1, 2].map(|n| {
            u128::from(random.hash_one((n, 0))) << 64 | u128::from(random.hash_one((n, 1)))
        }))
    }

    #[inline]
    pub(crate) fn of(&self, Key([low, high]): Key) -> Fingerprint {
        let [a, b, c] = self.0;
        let sum = a.wrapping_mul(low.into()).wrapping_add(b.wrapping_mul(high.into()));
        let hash = (sum.wrapping_add(c) >> 64) as u64;
        // A one-to-one scramble, or consecutive keys would land in a regular pattern.
        let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Fingerprint::new(hash ^ hash >> 32).unwrap_or(Fingerprint::MIN)
    }
}
