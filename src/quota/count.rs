//! A number of tokens as people write it.

use crate::error::excerpt;

/// These may follow the digits without a space, as in nginx's `10r/s`.
const REQUESTS: [&str; 5] = ["r", "req", "reqs", "request", "requests"];

/// A fraction in its lowest terms.
pub(super) struct Count {
    pub(super) numerator: u64,
    pub(super) denominator: u64,
}

impl Count {
    /// Reads text such as `1,000`, `0.2`, `10k` or `1.5 million input tokens`. `what` names it in an error.
    pub(super) fn parse(what: &str, text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let (number, words) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let (numerator, denominator) = parse_decimal(what, number.trim())?;
        let mut words = words.split_whitespace().peekable();
        let first = words.peek().copied().unwrap_or_default();
        let multiplier = multiplier_of(first);
        if multiplier.is_some() {
            words.next();
        }
        let is_glued = multiplier.is_none() && !number.ends_with(' ') && !REQUESTS.contains(&first);
        if let Some(word) = words.find(|word| is_glued || !is_noun(word)) {
            return Err(format!(
                "{} is ambiguous: the {what} may be {}, or that word may multiply it; write the {what} in digits alone",
                excerpt(word),
                number.trim()
            ));
        }
        let numerator = u128::from(numerator) * multiplier.unwrap_or(1);
        let divisor = gcd(numerator, denominator.into());
        Ok(Self {
            numerator: (numerator / divisor)
                .try_into()
                .map_err(|_| format!("the {what} {} is too large", excerpt(&text)))?,
            denominator: denominator / divisor as u64,
        })
    }

    /// `burst 2 times` and `burst 5 seconds` are no numbers of tokens, so few words may follow a burst.
    pub(super) fn parse_burst(text: &str) -> Result<u64, String> {
        let is_known = |word: &str| {
            multiplier_of(word).is_some()
                || REQUESTS.contains(&word)
                || ["", "token", "tokens"].contains(&word)
        };
        let wrong = || {
            format!(
                "a burst is a whole number of tokens, and not {}",
                excerpt(text)
            )
        };
        if !text
            .to_lowercase()
            .split(|c: char| !c.is_alphabetic())
            .all(is_known)
        {
            return Err(wrong());
        }
        Self::parse("burst", text)?.whole().ok_or_else(wrong)
    }

    pub(super) fn whole(&self) -> Option<u64> {
        (self.denominator == 1).then_some(self.numerator)
    }
}

/// Returns a numerator and a denominator.
fn parse_decimal(what: &str, text: &str) -> Result<(u64, u64), String> {
    // No group of thousands follows a zero, so that comma is a decimal one.
    let with_comma = text.strip_prefix("0,").map(|decimals| ("0", decimals));
    let Some((whole, decimals)) = with_comma.or(text.split_once('.')) else {
        let hint = if text.contains(',') {
            "; a fraction has a point, as in 1.5"
        } else {
            ""
        };
        return Ok((parse_number(what, text).map_err(|cause| cause + hint)?, 1));
    };
    if decimals.contains('.') {
        return Ok((parse_number(what, &text.replace('.', ","))?, 1));
    }
    let whole = parse_number(what, if whole.is_empty() { "0" } else { whole })?;
    if decimals.is_empty() || !decimals.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("the {what} {} is not a number", excerpt(text)));
    }
    let needed = decimals.trim_end_matches('0');
    if (1..1000).contains(&whole) && decimals.len() == 3 {
        let as_fraction = match needed.len() {
            0 => whole.to_string(),
            3 => format!("{whole}.{needed}0"),
            _ => format!("{whole}.{needed}"),
        };
        return Err(format!(
            "the {what} {} is ambiguous: write {whole}{decimals} if the point separates thousands, or {as_fraction} if it starts a fraction",
            excerpt(text)
        ));
    }
    let numerator = format!("{whole}{needed}").parse().ok();
    let fraction = numerator.zip(10_u64.checked_pow(needed.len() as u32));
    fraction.ok_or_else(|| format!("the {what} {} has too many digits", excerpt(text)))
}

/// Separators are taken only between groups of three, so that "1,5" is not read as 15.
pub(crate) fn parse_number(what: &str, text: &str) -> Result<u64, String> {
    let text = text.trim();
    let groups: Vec<_> = text.split([',', '_', ' ']).collect();
    let digits = groups.concat();
    if groups[0].is_empty()
        || groups[1..].iter().any(|group| group.len() != 3)
        || !digits.bytes().all(|byte| byte.is_ascii_digit())
    {
        return Err(format!(
            "the {what} {} is not a whole number",
            excerpt(text)
        ));
    }
    digits
        .parse()
        .map_err(|_| format!("the {what} {} is too large", excerpt(text)))
}

/// Whether `word` can be dropped. Dropping the `MB` of `10 MB/s` might cut the quota to a millionth.
fn is_noun(word: &str) -> bool {
    const SCALES: &str = "dozen hundred thousand lakh crore mil mio bln percent kilo meg gig tera peta \
        kib meb mib gib tib gb tb kop mop gop greq gtok";
    let is_plain = |piece: &str| {
        // No English word starts as `kreq` or `MTok` does.
        let after_prefix = piece
            .strip_prefix(['k', 'm'])
            .filter(|_| !piece.starts_with("msg"));
        piece.bytes().all(|byte| byte.is_ascii_lowercase())
            && after_prefix.is_none_or(|rest| rest.starts_with(['a', 'e', 'i', 'o', 'u', 'y']))
            && !piece.contains("illi")
            && !SCALES.split(' ').any(|scale| piece.starts_with(scale))
            && period_of(piece).is_none()
    };
    (word.len() > 2 || ["r", "ai"].contains(&word)) && word.split('-').all(is_plain)
}

fn multiplier_of(word: &str) -> Option<u128> {
    match word {
        "k" | "thousand" => Some(1000),
        "m" | "million" => Some(1_000_000),
        "bn" | "billion" => Some(1_000_000_000),
        _ => None,
    }
}

/// The period that a word such as `rpm` or `daily` stands for.
pub(super) fn period_of(word: &str) -> Option<&'static str> {
    Some(match word {
        "rps" | "qps" | "tps" => "s",
        "rpm" | "qpm" | "tpm" => "min",
        "rph" | "qph" | "tph" | "hourly" => "h",
        "rpd" | "qpd" | "tpd" | "daily" => "day",
        "weekly" => "week",
        "monthly" => "month",
        _ => return None,
    })
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
