//! Reads host files, in MXNet's form and Open MPI's. `remote` places the nodes on their hosts.

use std::net::Ipv6Addr;
use std::num::NonZeroU16;
use std::path::Path;

use kvscope::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct HostEntry {
    pub user: Option<String>,
    pub name: String,
    /// The port of its sshd.
    pub port: Option<u16>,
    /// How many workers it takes before the next host gets any.
    pub slots: u16,
}

impl HostEntry {
    fn is_same_login(&self, other: &Self) -> bool {
        (&self.user, &self.name, self.port) == (&other.user, &other.name, other.port)
    }

    /// `user@`, or nothing.
    pub fn user_prefix(&self) -> String {
        self.user.as_ref().map_or_else(String::new, |user| format!("{user}@"))
    }
}

/// The order in which workers take the hosts. As with MXNet's launcher, it begins after the last server's.
pub fn in_worker_order(hosts: &[HostEntry], servers: u16) -> impl Iterator<Item = &HostEntry> + Clone {
    let (early, late) = hosts.split_at(usize::from(servers).checked_rem(hosts.len()).unwrap_or(0));
    late.iter().chain(early)
}

#[derive(Default)]
pub struct HostFile {
    /// A host on several lines has the slots of them all.
    pub hosts: Vec<HostEntry>,
    /// Those given as `HOST:N` with no slots. N is a port here and in MXNet, but counts slots in MPICH.
    ambiguous: Vec<HostEntry>,
}

impl HostFile {
    /// Reads a file that names at least one host.
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read(path).map(|bytes| decode(&bytes)).map_err(|cause| cause.to_string());
        let file = text.and_then(|text| Ok(Self { hosts: parse(&text)?, ambiguous: ambiguous(&text) }));
        file.map_err(|cause| Error::new(format!("the host file {}: {cause}", path.display())))
    }

    /// What to add to the error when one of these hosts cannot be reached. It is usually nothing.
    pub fn hint(&self, hosts: &[HostEntry]) -> String {
        let is_ambiguous = |host: &&HostEntry| self.ambiguous.iter().any(|other| other.is_same_login(host));
        let Some(HostEntry { name, port: Some(port), .. }) = hosts.iter().find(is_ambiguous) else {
            return String::new();
        };
        format!(
            "; in the host file, \":{port}\" after {name} means ssh port {port}: for {port} slots, write \"{name} slots={port}\""
        )
    }
}

/// Windows saves UTF-16 as readily as UTF-8. Bytes that are neither can only be in a comment.
fn decode(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "").replace("\r\n", "\n")
}

/// The lines, without their comments.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default())
}

/// The hosts whose lines hold a login with a port, and nothing else.
fn ambiguous(text: &str) -> Vec<HostEntry> {
    lines(text).filter_map(|line| parse_login(line.trim()).ok()).filter(|host| host.port.is_some()).collect()
}

fn parse(text: &str) -> Result<Vec<HostEntry>, String> {
    let mut hosts: Vec<HostEntry> = Vec::new();
    for (number, line) in (1..).zip(lines(text)) {
        let Some(host) = parse_line(line).map_err(|cause| format!("line {number}: {cause}"))? else {
            continue;
        };
        match hosts.iter_mut().find(|old| old.is_same_login(&host)) {
            Some(old) => old.slots = old.slots.saturating_add(host.slots),
            None => hosts.push(host),
        }
    }
    if hosts.is_empty() { Err("it names no host".to_owned()) } else { Ok(hosts) }
}

fn parse_line(line: &str) -> Result<Option<HostEntry>, String> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = line.split_whitespace();
    let Some(mut host) = words.next().map(parse_login).transpose()? else { return Ok(None) };
    for word in words {
        match word.to_ascii_lowercase().split_once('=') {
            Some(("slots", count)) => host.slots = number("slots", count)?,
            Some(("port", port)) => host.port = Some(number("the port", port)?),
            Some(("max_slots" | "max-slots", count)) => drop(number("max_slots", count)?),
            _ => return Err(format!("{word:?} is not slots=N or port=N; give one host a line")),
        }
    }
    Ok(Some(host))
}

/// Reads `[USER@]HOST[:PORT]`. An IPv6 address needs brackets before a port.
fn parse_login(word: &str) -> Result<HostEntry, String> {
    let (user, address) = word.rsplit_once('@').map_or((None, word), |(user, rest)| (Some(user), rest));
    let (name, port) = match address.rsplit_once(':') {
        Some((name, port)) if !name.contains(':') || name.ends_with(']') => (name, Some(port)),
        _ => (address, None),
    };
    let name = name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name);
    // Nothing else may reach ssh's command line, where a leading dash would make an option.
    let is_plain = |text: &str| {
        text.starts_with(|letter| letter != '-')
            && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-@".contains(letter))
    };
    if !(user.is_none_or(is_plain) && (is_plain(name) || name.parse::<Ipv6Addr>().is_ok())) {
        return Err(format!("{word:?} is not [USER@]HOST[:PORT]"));
    }
    let port = port.map(|port| number("the port", port)).transpose()?;
    Ok(HostEntry { user: user.map(str::to_owned), name: name.to_owned(), port, slots: 1 })
}

fn number(what: &str, text: &str) -> Result<u16, String> {
    text.parse()
        .map(NonZeroU16::get)
        .map_err(|_| format!("{what} is {text:?}; expected a number from 1 to 65535"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(user: Option<&str>, name: &str, port: Option<u16>, slots: u16) -> HostEntry {
        HostEntry { user: user.map(str::to_owned), name: name.to_owned(), port, slots }
    }

    #[test]
    fn every_spelling_gives_the_same_hosts() {
        let plain = "# rack 1\na slots=2\nme@10.0.0.2:2222\n";
        let wide =
            |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect();
        let spellings: [Vec<u8>; 8] = [
            plain.into(),
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
            plain.replace('\n', "\r").into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
            b"a\nme@10.0.0.2 port=2222 # caf\xe9\na".into(),
            "\n\t a\u{a0}SLOTS = 2  max_slots=8#big\n  \n me@10.0.0.2:2222 ".into(),
            "a slots=1\na\nme@10.0.0.2:2222 slots=1".into(),
        ];
        for bytes in spellings {
            let expected = vec![host(None, "a", None, 2), host(Some("me"), "10.0.0.2", Some(2222), 1)];
            assert_eq!(parse(&decode(&bytes)), Ok(expected), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn an_ipv6_address_has_a_port_only_after_brackets() {
        let expected = [("fd00::22", None), ("fd00::1", Some(22)), ("::1", None)];
        let expected = expected.map(|(name, port)| host(None, name, port, 1));
        assert_eq!(parse("fd00::22\n[fd00::1]:22\n[::1]").unwrap(), expected);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (line, cause) in [
            ("a b", "\"b\" is not slots=N"),
            ("a,b", "\"a,b\" is not [USER@]HOST"),
            ("a slots=0", "slots is \"0\""),
            ("a:ssh", "the port is \"ssh\""),
            ("a:70000", "the port is \"70000\""),
            ("-v", "\"-v\" is not"),
            ("-v@a", "\"-v@a\" is not"),
            (":22", "\":22\" is not"),
            ("node[1-4]", "\"node[1-4]\" is not"),
        ] {
            let error = parse(&decode(format!("ok\r\n\r\n{line}").as_bytes())).unwrap_err();
            assert!(error.starts_with(&format!("line 3: {cause}")), "{error}");
        }
        assert_eq!(parse("# a\n\n").unwrap_err(), "it names no host");
    }
}
