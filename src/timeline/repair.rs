//! What `json` does with an event that is not JSON. PyTorch copies names into its traces as they are, with
//! any quotes, backslashes, control characters and bytes that are not UTF-8.

/// The longest event that is repaired.
pub const MAX_EVENT_BYTES: usize = 64 << 10;

/// How many of a file's events were malformed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Repairs {
    pub repaired: u64,
    pub skipped: u64,
}

impl Repairs {
    pub fn warning(self) -> Option<String> {
        let Self { repaired, skipped } = self;
        (repaired + skipped > 0).then(|| {
            format!("some of its events are not valid JSON; repaired {repaired} and left out {skipped}")
        })
    }
}

/// What a string is, which decides what may follow it.
#[derive(Clone, Copy)]
enum Place {
    Name,
    Member,
    Element,
}

/// The event at the start of `text` with its strings escaped, and how many bytes it took. The result may
/// still not be JSON.
pub fn escape_strings(text: &[u8]) -> Option<(String, usize)> {
    let text = &text[..text.len().min(MAX_EVENT_BYTES)];
    let mut escaped = Vec::new();
    let mut brackets = Vec::new();
    let mut at = 0;
    while at == 0 || !brackets.is_empty() {
        let byte = *text.get(at)?;
        at += 1;
        let follows_colon = byte == b'"' && escaped.trim_ascii_end().ends_with(b":");
        escaped.push(byte);
        match byte {
            b'{' | b'[' => brackets.push(byte),
            b'}' | b']' => drop(brackets.pop()),
            b'"' => {
                let place = match brackets.last()? {
                    b'[' => Place::Element,
                    _ if follows_colon => Place::Member,
                    _ => Place::Name,
                };
                at += escape_string(&text[at..], place, &mut escaped)?;
            }
            _ => {}
        }
    }
    // If anything else comes next, a string has been ended too early.
    let is_whole = matches!(text[at..].trim_ascii_start().first(), None | Some(b',' | b']'));
    is_whole.then(|| (String::from_utf8_lossy(&escaped).into_owned(), at))
}

/// Copies the rest of a string, up to the first quote that can be its end. Returns how many bytes that took.
fn escape_string(text: &[u8], place: Place, escaped: &mut Vec<u8>) -> Option<usize> {
    let mut at = 0;
    loop {
        let byte = *text.get(at)?;
        at += 1;
        match (byte, &text[at..]) {
            (b'"', rest) if may_follow(place, rest) => {
                escaped.push(byte);
                return Some(at);
            }
            (b'\\', [next @ (b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't'), ..]) => {
                escaped.extend([byte, *next]);
                at += 1;
            }
            (b'\\', [b'u', digits @ ..]) if digits.iter().take(4).all(u8::is_ascii_hexdigit) => {
                escaped.push(byte)
            }
            (b'"' | b'\\', _) => escaped.extend([b'\\', byte]),
            (..b' ', _) => escaped.extend(format!("\\u{byte:04x}").bytes()),
            _ => escaped.push(byte),
        }
    }
}

fn may_follow(place: Place, rest: &[u8]) -> bool {
    match (place, rest.trim_ascii_start()) {
        (Place::Name, [b':', ..]) | (Place::Element, [b',', ..]) => true,
        (Place::Member, [b',', rest @ ..]) => member_name(rest).is_some(),
        (Place::Member, [b'}', rest @ ..]) | (Place::Element, [b']', rest @ ..]) => {
            matches!(rest.trim_ascii_start().first(), None | Some(b',' | b'}' | b']'))
        }
        _ => false,
    }
}

/// The name of the member that `text` begins with, if it does.
fn member_name(text: &[u8]) -> Option<&[u8]> {
    let text = text.trim_ascii_start().strip_prefix(b"\"")?;
    let (name, rest) = text.split_at(text.iter().position(|&byte| byte == b'"')?);
    rest[1..].trim_ascii_start().starts_with(b":").then_some(name)
}

/// Where the event after the malformed one at the start of `text` begins.
pub fn next_event(text: &[u8]) -> Option<usize> {
    const FIELDS: [&[u8]; 9] = [b"ph", b"name", b"cat", b"pid", b"tid", b"ts", b"dur", b"id", b"args"];
    (1..text.len()).filter(|&at| text[at] == b'{').find(|&at| {
        let before = text[..at].trim_ascii_end().strip_suffix(b",");
        before.is_some_and(|before| before.trim_ascii_end().ends_with(b"}"))
            && member_name(&text[at + 1..]).is_some_and(|name| FIELDS.contains(&name))
    })
}
