//! Reads and merges binary captures. Their checksums are put right first, or no change would get past them.

use std::io::Read;

use serde::de::IgnoredAny;

use super::trace::merge;
use crate::trace::binary::{BLOCK_HEADER_BYTES, CaptureFormat, HEADER_BYTES, JsonStream};

/// The input is up to four captures, one after another. Each that opens must read as valid JSON, and together
/// they must merge as JSON traces do.
pub fn capture(bytes: &[u8]) {
    play(bytes);
}

/// Returns whether the captures merged.
fn play(mut bytes: &[u8]) -> bool {
    let mut files = Vec::new();
    while !bytes.is_empty() && files.len() < 4 {
        let next = (1..bytes.len()).find(|&at| CaptureFormat::of(&bytes[at..]) == CaptureFormat::Binary);
        files.extend(bytes.split_off(..next.unwrap_or(bytes.len())).map(repaired));
    }
    for mut stream in files.iter().filter_map(|file| JsonStream::new(&file[..]).ok()) {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        serde_json::from_str::<IgnoredAny>(&text).unwrap();
    }
    merge(files.iter().map(Vec::as_slice), CaptureFormat::Binary)
}

/// Gives each block its checksum, and the last one the length that is left.
fn repaired(file: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    let mut rest = file.get_mut(HEADER_BYTES..).unwrap_or_default();
    while let Some((header, contents)) = rest.split_first_chunk_mut::<BLOCK_HEADER_BYTES>() {
        let [len, checksum] = header.as_chunks_mut().0 else { unreachable!() };
        let (contents, later) = contents.split_at_mut(contents.len().min(u32::from_le_bytes(*len) as usize));
        *len = (contents.len() as u32).to_le_bytes();
        *checksum = crc32fast::hash(contents).to_le_bytes();
        rest = later;
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::seeds;

    #[test]
    fn the_seed_merges_and_no_change_to_it_panics() {
        let original = include_bytes!("../../fuzz/seeds/capture/job");
        assert!(play(original));
        let mut merged = 0;
        let mut panicked = Vec::new();
        for seed in seeds(60) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut changed = original.to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..original.len());
                match changed[at] {
                    // The descriptions are JSON, in which only another digit leaves a number.
                    b'0'..=b'9' => changed[at] = random.u8(b'0'..=b'9'),
                    b' '..=b'~' => {}
                    // These make a number as long as it can be.
                    _ if random.bool() => drop(changed.splice(at..at, vec![0xff; random.usize(1..10)])),
                    _ => changed[at] = random.u8(..),
                }
            }
            match std::panic::catch_unwind(|| play(&changed)) {
                Ok(has_merged) => merged += usize::from(has_merged && changed != original),
                Err(_) => panicked.push(seed),
            }
        }
        assert_eq!(panicked, [0; 0]);
        assert!(merged > 0);
    }
}
