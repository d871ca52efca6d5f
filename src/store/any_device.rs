//! Lets every kind of store take arrays on a GPU, by giving it their mirrors.

use super::interface::Transfers;
use super::transfer_list::{Entries, TransferList};
use crate::base::Result;
use crate::engine::{Array, Mirrors};
use crate::protocol::Key;

/// A store's transfers, for arrays wherever they are.
pub struct AnyDevice<'a>(pub &'a dyn Transfers);

impl AnyDevice<'_> {
    pub fn init(&self, values: Entries) -> Result<()> {
        Mirrors::around(arrays(values, false), |mirrors| self.0.init(&on_host(values, mirrors)))
    }

    #[inline]
    pub fn transfer(&self, list: &TransferList, priority: i32) -> Result<()> {
        if !list.arrays().any(|(array, _)| array.is_on_gpu()) {
            return self.0.transfer(list, priority);
        }
        Mirrors::around(list.arrays(), |mirrors| {
            self.0.transfer(&list.map(|array| mirrors.on_host(array)), priority)
        })
    }

    pub fn broadcast(&self, values: Entries, outputs: Entries, priority: i32) -> Result<()> {
        Mirrors::around(arrays(values, false).chain(arrays(outputs, true)), |mirrors| {
            self.0.broadcast(&on_host(values, mirrors), &on_host(outputs, mirrors), priority)
        })
    }
}

fn arrays<'a>(entries: Entries<'a>, are_written: bool) -> impl Iterator<Item = (&'a Array, bool)> {
    entries.iter().map(move |&(_, array)| (array, are_written))
}

fn on_host<'a>(entries: Entries<'a>, mirrors: &'a Mirrors) -> Vec<(Key<'a>, &'a Array)> {
    entries.iter().map(|&(key, array)| (key, mirrors.on_host(array))).collect()
}
