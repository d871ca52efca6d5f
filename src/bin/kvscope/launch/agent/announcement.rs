//! How an agent of mpirun or srun proves itself in a job with TLS, before it is sent the token.
//!
//! Anyone on the network may have read its bootstrap. So it draws a secret, and prints the secret's digest,
//! which its spawner brings to the launcher. It then sends the secret itself in its hello, inside TLS.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use kvscope::Result;
use parking_lot::{Condvar, Mutex};
use sha2::{Digest, Sha256};

use crate::console::print;
use crate::launch::tls::{hexadecimal, random_secret};

/// A spawner may put a label of its own before this.
const MARK: &str = "kvscope-agent-digest ";
/// A longer line is no announcement, and is passed on unfinished.
const MAX_LINE: usize = 4 << 10;

fn digest(secret: &str) -> String {
    hexadecimal(&Sha256::digest(secret))
}

/// What an agent with this secret prints.
pub fn line(secret: &str) -> String {
    format!("{MARK}{}\n", digest(secret))
}

/// The agent's part. Returns the secret.
pub fn announce() -> Result<String> {
    let secret = random_secret()?;
    print(&line(&secret))?;
    Ok(secret)
}

/// The digests that the launcher has seen. Clones share them.
#[derive(Clone, Default)]
pub struct Announcements(Arc<(Mutex<HashSet<String>>, Condvar)>);

impl Announcements {
    /// A sink for a spawner's output, which takes the announcements out and gives `rest` all else.
    pub fn filter<S: FnMut(&[u8])>(&self, mut rest: S) -> impl FnMut(&[u8]) + use<S> {
        let announcements = self.clone();
        let mut line = Vec::new();
        move |chunk| {
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") || line.len() > MAX_LINE {
                    if !announcements.take(&line) {
                        rest(&line);
                    }
                    line.clear();
                }
            }
            if chunk.is_empty() {
                rest(&line);
                rest(&[]);
            }
        }
    }

    /// Returns whether the line was an announcement.
    fn take(&self, line: &[u8]) -> bool {
        let line = String::from_utf8_lossy(line);
        let Some((_, announced)) = line.split_once(MARK) else { return false };
        let (digests, arrival) = &*self.0;
        digests.lock().insert(announced.trim().to_owned());
        arrival.notify_all();
        true
    }

    /// Whether this secret has been announced, or is within `patience`. Each counts once.
    pub fn redeem(&self, secret: &str, patience: Duration) -> bool {
        let wanted = digest(secret);
        let (digests, arrival) = &*self.0;
        let mut digests = digests.lock();
        arrival.wait_while_for(&mut digests, |digests| !digests.contains(&wanted), patience);
        digests.remove(&wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_announced_secret_counts_and_other_output_is_kept() {
        let announcements = Announcements::default();
        let mut kept = Vec::new();
        let output = format!("a warning\n3: {}no end", line("secret"));
        let sink = announcements.filter(|chunk| kept.extend_from_slice(chunk));
        output.as_bytes().chunks(7).chain([&[][..]]).for_each(sink);
        assert_eq!(kept, b"a warning\nno end");
        let tried = ["guess", &digest("secret"), "secret", "secret"];
        assert_eq!(
            tried.map(|secret| announcements.redeem(secret, Duration::ZERO)),
            [false, false, true, false]
        );
    }
}
