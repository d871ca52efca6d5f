//! Writes tables to a plain safetensors file, for serving.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::atomic_file::{AtomicFile, destination};
use super::file::Checkpoint;
use crate::base::{Buffer, Context, Error, Result};
use crate::protocol::checkpoint::BLOCK_BYTES;
use crate::store::tables::{Table, Tables};
use crate::tensor::DType;
use crate::tensor::kernels::narrow;

const FORMAT: (&str, u32) = ("kvscope.export", 1);

/// Exports the tables with these names, or all.
pub fn export(tables: &Tables, path: &Path, names: Option<&[&str]>) -> Result<()> {
    let write = || {
        let chosen = tables.select(names)?;
        let path = destination(path)?;
        let mut ids = chosen.iter().map(|table| tables.ids(table.name())).collect::<Result<Vec<_>>>()?;
        let listed: usize = ids.iter().map(Vec::len).sum();
        let new = AtomicFile::new(&path).map_err(Error::new)?;
        let file = lay_out(&new, &chosen, &ids)?;
        chosen.iter().zip(&mut ids).try_for_each(|(table, ids)| fetch_rows(tables, table, ids, &file))?;
        if ids.iter().map(Vec::len).sum::<usize>() == listed {
            return finish(&file, &chosen, &ids).and_then(|()| new.publish().map_err(Error::new));
        }
        // Other workers have made some rows go meanwhile, so the tensors are too long.
        let shorter = AtomicFile::new(&path).map_err(Error::new)?;
        let copy = lay_out(&shorter, &chosen, &ids)?;
        for (table, ids) in chosen.iter().zip(&ids) {
            let (name, len) =
                (weight_name(table), ids.len() * table.settings.width * table.settings.dtype.size());
            for offset in (0..len).step_by(BLOCK_BYTES) {
                copy.write(&name, offset, &file.read(&name, offset, BLOCK_BYTES.min(len - offset))?)?;
            }
        }
        finish(&copy, &chosen, &ids).and_then(|()| shorter.publish().map_err(Error::new))
    };
    write().context(|| format!("cannot export to {}", path.display()))
}

fn ids_name(table: &Table) -> String {
    format!("{}.ids", table.name())
}

fn weight_name(table: &Table) -> String {
    format!("{}.weight", table.name())
}

fn lay_out<'a>(new: &'a AtomicFile, tables: &[Arc<Table>], ids: &[Vec<u64>]) -> Result<Checkpoint<'a>> {
    let tensors = tables.iter().zip(ids).flat_map(|(table, ids)| {
        let shape = vec![ids.len(), table.settings.width];
        [(ids_name(table), DType::I64, vec![ids.len()]), (weight_name(table), table.settings.dtype, shape)]
    });
    Checkpoint::create(&new.file, FORMAT, BTreeMap::new(), tensors.collect())
}

/// Writes the rows of those `ids` that still have one, and keeps only those.
fn fetch_rows(tables: &Tables, table: &Table, ids: &mut Vec<u64>, file: &Checkpoint) -> Result<()> {
    let dtype = table.settings.dtype;
    let mut kept = 0;
    for start in (0..ids.len()).step_by(table.block_rows()) {
        let (found, values) =
            tables.read_rows(table, &ids[start..ids.len().min(start + table.block_rows())])?;
        let mut bytes = Buffer::zeroed(values.len() * dtype.size())?;
        match dtype {
            DType::F32 => bytes.copy_from_slice(cast_slice(&values)),
            half => narrow(half, &mut bytes, &values),
        }
        file.write(&weight_name(table), kept * table.settings.width * dtype.size(), &bytes)?;
        ids[kept..][..found.len()].copy_from_slice(&found);
        kept += found.len();
    }
    ids.truncate(kept);
    Ok(())
}

fn finish(file: &Checkpoint, tables: &[Arc<Table>], ids: &[Vec<u64>]) -> Result<()> {
    tables.iter().zip(ids).try_for_each(|(table, ids)| file.write(&ids_name(table), 0, cast_slice(ids)))?;
    file.seal()
}
