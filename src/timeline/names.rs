//! Small numbers for names, which all the files of a recording share.

use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Numbering {
    numbers: FxHashMap<Box<str>, u32>,
}

impl Numbering {
    pub fn number(&mut self, name: &str) -> u32 {
        let next = self.numbers.len() as u32;
        self.numbers.get(name).copied().unwrap_or_else(|| *self.numbers.entry(name.into()).or_insert(next))
    }

    /// The names, in the order of their numbers.
    pub fn into_names(self) -> Vec<String> {
        let mut names = vec![String::new(); self.numbers.len()];
        self.numbers.into_iter().for_each(|(name, number)| names[number as usize] = name.into());
        names
    }
}

#[derive(Default)]
pub struct Names {
    pub keys: Numbering,
    /// Of phases and collectives.
    pub spans: Numbering,
}
