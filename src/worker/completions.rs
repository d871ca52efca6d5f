//! Which of a store's operations have finished, so that a wait can cover exactly those issued before it.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Completions {
    /// The number of the oldest unfinished operation.
    oldest: u64,
    /// Whether each operation from `oldest` on has finished.
    finished: VecDeque<bool>,
}

impl Completions {
    pub fn next_number(&self) -> u64 {
        self.oldest + self.finished.len() as u64
    }

    /// Numbers a new operation.
    pub fn open(&mut self) -> u64 {
        self.finished.push_back(false);
        self.next_number() - 1
    }

    pub fn close(&mut self, number: u64) {
        self.finished[(number - self.oldest) as usize] = true;
        while self.finished.front() == Some(&true) {
            self.finished.pop_front();
            self.oldest += 1;
        }
    }

    pub fn has_finished_before(&self, number: u64) -> bool {
        self.oldest >= number
    }
}
