//! A number of tokens as people write it.

use crate::error::excerpt;

const MULTIPLIERS: [(&[&str], u128); 3] = [
    (&["k", "thousand"], 1000),
    (&["m", "million"], 1_000_000),
    (&["bn", "billion"], 1_000_000_000),
];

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
        let first = words.peek().copied().unwrap_or("r");
        let multiplier = MULTIPLIERS.iter().find(|(names, _)| names.contains(&first));
        let multiplier = multiplier.inspect(|_| _ = words.next());
        let is_glued = multiplier.is_none() && !number.ends_with(' ') && !REQUESTS.contains(&first);
        if let Some(word) = words.find(|word| is_glued || !is_noun(word)) {
            return Err(format!(
                "{} is ambiguous: it may only name what is counted, or change the number; write the {what} in digits alone",
                excerpt(word)
            ));
        }
        let numerator = u128::from(numerator) * multiplier.map_or(1, |multiplier| multiplier.1);
        let divisor = gcd(numerator, denominator.into());
        Ok(Self {
            numerator: (numerator / divisor)
                .try_into()
                .map_err(|_| format!("the {what} {} is too large", excerpt(&text)))?,
            denominator: denominator / divisor as u64,
        })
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
        return Ok((parse_number(what, text)?, 1));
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
    const NUMBERS: &str = "dozen hundred thousand lakh crore mil mln mio mrd bln tib";
    const PREFIXES: &str = "k m g kilo mega giga tera kibi mebi gibi";
    const UNITS: &str = "bit bps byte ib msg op qp req rp tok tp";
    let is_scaled = |prefix| {
        let rest = word.strip_prefix(prefix).unwrap_or("");
        UNITS.split(' ').any(|unit| rest.starts_with(unit))
    };
    let is_number = |number| word.strip_suffix('s').unwrap_or(word) == number;
    word.bytes().all(|c| c.is_ascii_lowercase() || c == b'-')
        && (word.len() > 2 || ["r", "ai", "of"].contains(&word))
        && !word.contains("illi")
        && !NUMBERS.split(' ').any(is_number)
        && !PREFIXES.split(' ').any(is_scaled)
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
