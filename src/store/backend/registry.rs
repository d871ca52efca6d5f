//! The backends that a process knows, by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::contract::Backend;
use super::teststore::TestStore;
use crate::base::{Result, ensure};
use crate::store::built_in::BuiltIn;

type Factory = Arc<dyn Fn() -> Result<Box<dyn Backend>> + Send + Sync>;

pub struct Registry(Mutex<BTreeMap<String, Factory>>);

impl Default for Registry {
    fn default() -> Self {
        let teststore: Factory = Arc::new(|| Ok(Box::new(TestStore)));
        Self(Mutex::new([("teststore".to_owned(), teststore)].into()))
    }
}

impl Registry {
    /// Whether a backend could be given this name. That also makes it safe in a file's name.
    pub fn is_free(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        is_word(&name) && BuiltIn::named(&name).is_none() && !self.0.lock().contains_key(&name)
    }

    pub fn register(&self, name: &str, factory: Factory) -> Result<()> {
        let kind = name.to_ascii_lowercase();
        ensure!(is_word(&kind), "a backend's name is letters, digits and underscores, not {name:?}");
        let mut factories = self.0.lock();
        ensure!(
            BuiltIn::named(&kind).is_none() && !factories.contains_key(&kind),
            "there is already a store type {name:?}"
        );
        factories.insert(kind, factory);
        Ok(())
    }

    /// Makes a backend, if one has this name in lower case.
    pub fn create(&self, kind: &str) -> Option<Result<Box<dyn Backend>>> {
        // A factory may itself create a store, or register one.
        let factory = self.0.lock().get(kind).cloned();
        factory.map(|factory| factory())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }
}

fn is_word(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
