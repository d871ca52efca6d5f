//! Writes tables to a plain safetensors file, for serving.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::atomic_file::{AtomicFile, destination};
use super::file::Checkpoint;
use crate::base::{Buffer, Context, Error, Result};
use crate::store::tables::{Table, Tables};
use crate::tensor::DType;
use crate::tensor::kernels::narrow;

const FORMAT: (&str, u32) = ("kvscope.export", 1);

/// Exports the tables with these names, or all.
pub fn export(tables: &Arc<Tables>, path: &Path, names: Option<&[&str]>) -> Result<()> {
    let write = || {
        let chosen = tables.select(names)?;
        let path = destination(path)?;
        let ids = chosen.iter().map(|table| tables.ids(table.name())).collect::<Result<Vec<_>>>()?;
        let tensors = chosen.iter().zip(&ids).flat_map(|(table, ids)| {
            let [ids_name, weight_name] = tensor_names(table);
            let shape = vec![ids.len(), table.settings.width];
            [(ids_name, DType::I64, vec![ids.len()]), (weight_name, table.settings.dtype, shape)]
        });
        let new = AtomicFile::new(&path).map_err(Error::new)?;
        let file = Checkpoint::create(&new.file, FORMAT, BTreeMap::new(), tensors.collect())?;
        chosen.iter().zip(&ids).try_for_each(|(table, ids)| copy_table(tables, table, ids, &file))?;
        file.seal()?;
        new.publish().map_err(Error::new)
    };
    write().context(|| format!("cannot export to {}", path.display()))
}

fn tensor_names(table: &Table) -> [String; 2] {
    ["ids", "weight"].map(|part| format!("{}.{part}", table.name()))
}

fn copy_table(tables: &Arc<Tables>, table: &Table, ids: &[u64], file: &Checkpoint) -> Result<()> {
    let [ids_name, weight_name] = tensor_names(table);
    file.write(&ids_name, 0, cast_slice(ids))?;
    let dtype = table.settings.dtype;
    let mut offset = 0;
    for ids in ids.chunks(table.block_rows()) {
        let values = tables.read_rows(table, ids)?;
        let mut bytes = Buffer::zeroed(values.len() * dtype.size())?;
        match dtype {
            DType::F32 => bytes.copy_from_slice(cast_slice(&values)),
            half => narrow(half, &mut bytes, &values),
        }
        file.write(&weight_name, offset, &bytes)?;
        offset += bytes.len();
    }
    Ok(())
}
