//! Plays commands and requests to a server's tables.

use crate::base::{Buffer, Result};
use crate::protocol::tables::{TableCommand, unframe};
use crate::server::{ReadRequest, TableSet};
use crate::transfer::{Chunk, Reassembler, Source};

/// Each line is a head, and after a tab the bytes that follow it.
pub fn tables(bytes: &[u8]) {
    play(bytes);
}

/// Returns how many lines were taken.
fn play(bytes: &[u8]) -> usize {
    let mut set = TableSet::new(0, 1, 1);
    bytes.split(|&byte| byte == b'\n').filter(|line| take(&mut set, line).is_ok()).count()
}

fn take(set: &mut TableSet, line: &[u8]) -> Result<()> {
    let (head, arrays) = line.split_at(line.iter().position(|&byte| byte == b'\t').unwrap_or(line.len()));
    let len = head.len().next_multiple_of(8);
    let parts = [
        &(len as u64).to_le_bytes(),
        head,
        &[b' '; 8][..len - head.len()],
        arrays.get(1..).unwrap_or_default(),
    ];
    let bytes = Buffer::copy_of(&parts.concat())?;
    match unframe(&bytes) {
        // The input must not name files.
        Ok((TableCommand::Save { .. } | TableCommand::Stage { .. }, _)) => Ok(()),
        Ok(_) => set.execute(0, &bytes).map(drop),
        Err(_) => {
            let request = ReadRequest::new(Reassembler::starting_with(Chunk::whole(Source::Owned(bytes))))?;
            set.check(&request)?;
            match request.head.kind.is_lookup() {
                true => set.look_up(&request, &mut Buffer::zeroed(request.head.reply_len())?),
                false => set.step_alone(&request),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_is_taken_whole_and_no_change_to_it_panics() {
        let seed = include_bytes!("../../fuzz/seeds/tables/training").trim_ascii_end();
        assert_eq!(play(seed), seed.split(|&byte| byte == b'\n').count());
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..300 {
            let mut changed = seed.to_vec();
            for _ in 0..4 {
                changed[random.usize(..seed.len())] = b"0129\xff"[random.usize(..5)];
            }
            play(&changed);
        }
    }
}
