//! One event of a Chrome trace, as `json` hands it to `scan` and `merge`. Its fields are left as text.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::SmallVec;

/// Times beyond this many nanoseconds, which is the year 2096, are nonsense.
pub const MAX_TIME: i64 = 4_000_000_000_000_000_000;
/// The category of the events that a merge adds, as JSON. A later merge makes them afresh.
pub const DERIVED_CATEGORY: &str = "\"merge\"";

/// An event. Each text is JSON, so a string has its quotes, and a missing field is empty.
#[derive(Default)]
pub struct RawEvent<'a> {
    pub ph: &'a str,
    pub pid: &'a str,
    pub tid: &'a str,
    pub ts: &'a str,
    pub dur: &'a str,
    pub cat: &'a str,
    pub name: &'a str,
    pub args: &'a str,
    /// The names and values of the other fields.
    pub rest: SmallVec<[(&'a str, &'a str); 2]>,
}

impl<'de> Deserialize<'de> for RawEvent<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RawEvent::default())
    }
}

impl<'de> Visitor<'de> for RawEvent<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a trace event")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let value = value.get();
            match name.get() {
                "\"ph\"" => self.ph = value,
                "\"pid\"" => self.pid = value,
                "\"tid\"" => self.tid = value,
                "\"ts\"" => self.ts = value,
                "\"dur\"" => self.dur = value,
                "\"cat\"" => self.cat = value,
                "\"name\"" => self.name = value,
                "\"args\"" => self.args = value,
                other => self.rest.push((other, value)),
            }
        }
        Ok(self)
    }
}

impl<'a> RawEvent<'a> {
    /// The letter that says what kind of event it is.
    pub fn kind(&self) -> Option<u8> {
        if let [b'"', kind, b'"'] = *self.ph.as_bytes() { Some(kind) } else { None }
    }

    /// The `args`, if they have the form of `T`.
    pub fn arguments<T: Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(self.args).ok()
    }

    /// Whether a merge added it.
    pub fn is_derived(&self) -> bool {
        self.cat == DERIVED_CATEGORY
    }
}

/// The text of a JSON string, or the JSON of anything else.
pub fn unquote(json: &str) -> Cow<'_, str> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(plain) if !plain.contains('\\') => plain.into(),
        _ => serde_json::from_str::<String>(json).map_or(json.into(), Cow::Owned),
    }
}

/// Reads microseconds as nanoseconds. A float would lose the last digits of a time since 1970.
pub fn nanoseconds(json: &str) -> Option<i64> {
    let text = json.trim_matches('"');
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let exact = whole.parse::<u64>().ok().filter(|_| fraction.bytes().all(|digit| digit.is_ascii_digit()));
    let time = match exact {
        Some(whole) => {
            let digits = fraction.bytes().chain([b'0'; 3]).take(3);
            i64::try_from(whole.checked_mul(1000)?)
                .ok()?
                .checked_add(digits.fold(0, |ns, digit| 10 * ns + i64::from(digit - b'0')))?
        }
        None => (text.parse::<f64>().ok().filter(|time| time.is_finite())? * 1000.0).round() as i64,
    };
    (-MAX_TIME..=MAX_TIME).contains(&time).then_some(time)
}

/// Reads a whole number, which a tool that rewrote the trace may have spelled as `12.0`, `1.2e1` or `"12"`.
pub fn whole_number<T: TryFrom<i64>>(json: &str) -> Option<T> {
    let text = json.trim_matches('"');
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < i64::MAX as f64;
    let exact = text.strip_suffix(".0").unwrap_or(text).parse().ok();
    exact.or_else(|| text.parse().ok().filter(is_whole).map(|number| number as i64))?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_every_nanosecond() {
        assert_eq!(nanoseconds("1798167032521323.0019"), Some(1_798_167_032_521_323_001));
        assert_eq!(["7", "\"7.5\"", "-0.5", "1.5e2"].map(nanoseconds), [7000, 7500, -500, 150_000].map(Some));
        assert_eq!(["", "null", "1e300", "\"inf\""].map(nanoseconds), [None; 4]);
    }

    #[test]
    fn a_whole_number_may_be_spelled_in_any_way() {
        assert_eq!(["12", "12.0", "1.2e1", "\"12\""].map(whole_number), [Some(12u32); 4]);
        assert_eq!(["", "null", "1.5", "-1", "1e30", "\"inf\""].map(whole_number::<u32>), [None; 6]);
    }
}
