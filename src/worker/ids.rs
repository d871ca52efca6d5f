//! The numbers of a worker's requests and commands.

/// The next number. They wrap around before `i32::MAX`, which ps-lite reserves.
#[derive(Default)]
pub struct Ids(i32);

impl Ids {
    /// The first of `count` in a row.
    pub fn take(&mut self, count: i32) -> i32 {
        let first = if self.0 <= i32::MAX - count { self.0 } else { 0 };
        self.0 = first + count;
        first
    }
}
