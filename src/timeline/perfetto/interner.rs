//! Gives numbers to the texts of `events`, so that the file holds each only once.

use prost::Message;
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::messages::{DebugAnnotation, InternedData, InternedString};

/// Further texts, and longer ones, are written out at each use. That bounds the tables' memory.
const MAX_TEXTS: usize = 1 << 16;
const MAX_TEXT_BYTES: usize = 256;

/// A text's number, or else the text itself.
type Reference = (Option<u64>, Option<String>);

#[derive(Default)]
struct Table {
    numbers: FxHashMap<Box<str>, u64>,
    /// Those that the file does not have yet.
    new: Vec<InternedString>,
}

impl Table {
    fn refer(&mut self, text: &str) -> Reference {
        if let Some(&iid) = self.numbers.get(text) {
            return (Some(iid), None);
        }
        if self.numbers.len() == MAX_TEXTS || text.len() > MAX_TEXT_BYTES {
            return (None, Some(text.to_owned()));
        }
        let iid = self.numbers.len() as u64 + 1;
        self.numbers.insert(text.into(), iid);
        self.new.push(InternedString { iid, text: Some(text.to_owned()) });
        (Some(iid), None)
    }
}

#[derive(Default)]
pub struct Interner {
    categories: Table,
    names: Table,
    argument_names: Table,
    argument_values: Table,
}

impl Interner {
    pub fn category(&mut self, text: &str) -> Reference {
        self.categories.refer(text)
    }

    pub fn name(&mut self, text: &str) -> Reference {
        self.names.refer(text)
    }

    /// An encoded annotation for each member of the JSON object `args`.
    pub fn arguments(&mut self, args: &str) -> Vec<Vec<u8>> {
        let Ok(Value::Object(members)) = serde_json::from_str(args) else { return Vec::new() };
        let annotations = members.iter().filter_map(|(name, value)| self.member(name, value));
        annotations.map(|annotation| annotation.encode_to_vec()).collect()
    }

    fn member(&mut self, name: &str, value: &Value) -> Option<DebugAnnotation> {
        let annotation = self.value(value)?;
        let (name_iid, name) = self.argument_names.refer(name);
        Some(DebugAnnotation { name_iid, name, ..annotation })
    }

    /// Perfetto shows no null, and no empty list or object.
    fn value(&mut self, value: &Value) -> Option<DebugAnnotation> {
        let mut out = DebugAnnotation::default();
        match value {
            Value::Null => {}
            Value::Bool(value) => out.bool_value = Some(*value),
            Value::Number(number) if number.is_i64() => out.int_value = number.as_i64(),
            Value::Number(number) if number.is_u64() => out.uint_value = number.as_u64(),
            Value::Number(number) => out.double_value = number.as_f64(),
            Value::String(text) => {
                (out.string_value_iid, out.string_value) = self.argument_values.refer(text)
            }
            Value::Array(items) => {
                out.array_values = items.iter().filter_map(|item| self.value(item)).collect()
            }
            Value::Object(members) => {
                out.dict_entries =
                    members.iter().filter_map(|(name, value)| self.member(name, value)).collect()
            }
        }
        (out.encoded_len() > 0).then_some(out)
    }

    /// The texts that have been given numbers since the last call. They must be written before their uses.
    pub fn take_new(&mut self) -> Option<InternedData> {
        let new = InternedData {
            event_categories: std::mem::take(&mut self.categories.new),
            event_names: std::mem::take(&mut self.names.new),
            debug_annotation_names: std::mem::take(&mut self.argument_names.new),
            debug_annotation_string_values: std::mem::take(&mut self.argument_values.new),
        };
        (new.encoded_len() > 0).then_some(new)
    }
}
