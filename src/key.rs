//! A client's identity, in a fixed size.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU64;

use siphasher::sip128::{Hasher128, SipHasher13, SipHasher24};

/// A host picks its addresses freely within a /64, and a home is often given a /56.
pub(crate) const DEFAULT_IPV6_PREFIX: u8 = 56;

/// Whom a request is counted against: a user, an API key, a tenant.
///
/// A key is 16 bytes whatever it was made from. Making one never allocates, and `Debug` never shows
/// its contents.
///
/// ```
/// use std::net::IpAddr;
/// use tower_weir::Key;
///
/// assert_eq!(Key::new("user-42"), Key::new(b"user-42"));
/// assert_ne!(Key::from(42), Key::new("42"));
///
/// let address: IpAddr = "192.0.2.7".parse()?;
/// let login = Key::join([Key::from(address), Key::new("ada")]);
/// assert_eq!(format!("{login:?}"), "Key(..)");
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u64; 2]);

/// Keeps keys of different sources apart, so that no text can pose as an address.
#[derive(Clone, Copy)]
enum KeySource {
    Text = 0x00,
    Address = 0x20,
    Plan = 0x40,
    Number = 0x60,
    Parts = 0x80,
}

impl Key {
    /// Makes a key from text or bytes of any length.
    #[inline]
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self::pack(KeySource::Text, bytes.as_ref())
    }

    /// Makes one key from several, such as an address and a user name.
    ///
    /// The order matters, and so does where one part ends. `["ab", "c"]` and `["a", "bc"]` give
    /// different keys.
    pub fn join(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut hasher = SipHasher13::new();
        for Self(halves) in parts {
            hasher.write(halves.map(u64::to_le_bytes).as_flattened());
        }
        Self::pack(KeySource::Parts, &hasher.finish128().as_bytes()[..15])
    }

    /// The key of a request, from the parts that it has. One that lacks them all has none.
    pub(crate) fn of_parts(parts: impl ExactSizeIterator<Item = Option<Self>>) -> Option<Self> {
        if parts.len() == 1 {
            return parts.last()?;
        }
        let mut has_any = false;
        let key = Self::join(parts.map(|part| {
            has_any |= part.is_some();
            part.unwrap_or_else(|| Self::join([]))
        }));
        has_any.then_some(key)
    }

    /// IPv6 addresses that share their first `ipv6_prefix` bits are one client.
    #[inline]
    pub(crate) fn of_address(address: IpAddr, ipv6_prefix: u8) -> Self {
        match address {
            IpAddr::V4(v4) => Self::pack(KeySource::Address, &v4.octets()),
            IpAddr::V6(v6) => Self::of_ipv6(v6, ipv6_prefix),
        }
    }

    fn of_ipv6(address: Ipv6Addr, prefix: u8) -> Self {
        if let Some(v4) = embedded_ipv4(address.into()) {
            return Self::pack(KeySource::Address, &v4.octets());
        }
        // A site's own translator may put the IPv4 address anywhere after 64:ff9b:1::/48.
        let prefix = if address.segments().starts_with(&[0x64, 0xff9b, 1]) {
            128
        } else {
            prefix
        };
        let host = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
        match (address.to_bits() & !host).to_be_bytes() {
            // A masked address ends in zero, so it fits without being hashed.
            [prefix @ .., 0] => Self::pack(KeySource::Address, &prefix),
            whole => Self::pack(KeySource::Address, &whole),
        }
    }

    /// The key that requests share in a local limiter if they have this plan and no key of their own.
    pub(crate) fn of_plan(parts: &[impl Hash]) -> Self {
        let mut hasher = SipHasher13::new();
        Hash::hash_slice(parts, &mut hasher);
        Self::pack(KeySource::Plan, &hasher.finish128().as_bytes()[..15])
    }

    /// Like [`of_plan`](Self::of_plan), but slower, and as the names of Redis keys need it.
    #[allow(dead_code, reason = "only a shared store needs it")]
    pub(crate) fn of_plan_text(plan: impl fmt::Display) -> Self {
        Self::pack(KeySource::Plan, plan.to_string().as_bytes())
    }

    /// Keeps up to 15 bytes as they are, and hashes anything longer. The last byte says which.
    ///
    /// The names of stored Redis keys derive from the result, so it can never change.
    #[inline]
    fn pack(source: KeySource, bytes: &[u8]) -> Self {
        let mut packed = [0; 16];
        if bytes.len() < 16 {
            packed[..bytes.len()].copy_from_slice(bytes);
        } else {
            packed = SipHasher24::new().hash(bytes).as_bytes();
        }
        let packed = u128::from_le_bytes(packed);
        let tag = source as u64 | bytes.len().min(16) as u64;
        let high = (packed >> 64) as u64 & (u64::MAX >> 8);
        Self([packed as u64, high | tag << 56])
    }

    /// A digest that is the same in every process.
    #[allow(dead_code, reason = "only a shared store needs it")]
    pub(crate) fn digest(self) -> u128 {
        let bytes = self.0.map(u64::to_le_bytes);
        u128::from_le_bytes(SipHasher24::new().hash(bytes.as_flattened()).as_bytes())
    }
}

/// Groups addresses as [`ClientAddress::new`](crate::ClientAddress::new) does, so one IPv6 /56 is
/// one key.
impl From<IpAddr> for Key {
    fn from(address: IpAddr) -> Self {
        Self::of_address(address, DEFAULT_IPV6_PREFIX)
    }
}

impl From<Ipv4Addr> for Key {
    fn from(address: Ipv4Addr) -> Self {
        IpAddr::V4(address).into()
    }
}

/// One /56 is one key.
impl From<Ipv6Addr> for Key {
    fn from(address: Ipv6Addr) -> Self {
        IpAddr::V6(address).into()
    }
}

macro_rules! from_number {
    ($($type:ty),*) => {$(
        /// Equal numbers give the same key, whatever their types are.
        impl From<$type> for Key {
            #[inline]
            fn from(number: $type) -> Self {
                Self::pack(KeySource::Number, &(number as i128).to_le_bytes()[..9])
            }
        }
    )*};
}

from_number!(i16, i32, i64, u16, u32, u64, usize);

/// Equal numbers give the same key, whatever their types are.
impl From<u128> for Key {
    #[inline]
    fn from(number: u128) -> Self {
        match u64::try_from(number) {
            Ok(small) => small.into(),
            Err(_) => Self::pack(KeySource::Number, &number.to_le_bytes()),
        }
    }
}

/// The IPv4 client that an IPv6 address stands for: a mapped address, NAT64, 6to4 or Teredo.
pub(crate) fn embedded_ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(address) = address else {
        return None;
    };
    let bits = address.to_bits();
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => Some(bits as u32),
        [0x2002, ..] => Some((bits >> 80) as u32),
        [0x2001, 0, ..] => Some(!(bits as u32)),
        _ => None,
    }
    .map(Ipv4Addr::from_bits)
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
pub(crate) struct Fingerprinter(pub(crate) [u128; 3]);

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
        let sum = a
            .wrapping_mul(low.into())
            .wrapping_add(b.wrapping_mul(high.into()));
        let hash = (sum.wrapping_add(c) >> 64) as u64;
        // A one-to-one scramble, or consecutive keys would land in a regular pattern.
        let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Fingerprint::new(hash ^ hash >> 32).unwrap_or(Fingerprint::MIN)
    }
}
