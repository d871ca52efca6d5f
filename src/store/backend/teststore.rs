//! `teststore`: the least that a backend can be.

use super::contract::{Backend, Tensor};
use crate::base::Result;

/// A job of one worker. Its value is already rank 0's, and already the sum of everyone's.
pub struct TestStore;

impl Backend for TestStore {
    fn rank(&self) -> u32 {
        0
    }

    fn workers(&self) -> u32 {
        1
    }

    fn broadcast(&mut self, _key: &str, _value: &mut Tensor) -> Result<()> {
        Ok(())
    }

    fn pushpull(&mut self, _key: &str, _value: &mut Tensor, _priority: i32) -> Result<()> {
        Ok(())
    }
}
