//! Trace files, merged into a timeline.

use crate::timeline::{Input, Recording};
use crate::trace::binary::CaptureFormat;

/// Files that load, here separated by NUL bytes, must merge into a timeline that loads.
pub fn trace(bytes: &[u8]) {
    merge(bytes.splitn(4, |&byte| byte == 0), CaptureFormat::Json);
}

/// Returns whether the files merged.
pub(super) fn merge<'a>(files: impl Iterator<Item = &'a [u8]>, format: CaptureFormat) -> bool {
    let scratch = tempfile::tempdir().unwrap();
    let save = |(at, text): (usize, &[u8])| {
        let path = scratch.path().join(format!("{at}.{}", format.extension()));
        std::fs::write(&path, text).unwrap();
        Input::from(&path)
    };
    let inputs: Vec<Input> = files.enumerate().map(save).collect();
    let Ok(mut recording) = Recording::load(&inputs, &|_| {}) else { return false };
    recording.report().ok();
    let merged = scratch.path().join("timeline.json");
    let is_written = recording.write(&merged, &|_| {}).is_ok();
    if is_written {
        Recording::load(&[Input::from(&merged)], &|_| {}).unwrap();
    }
    is_written
}
