//! The safetensors file: its header, its checksum, and reading and writing parts of its tensors.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::base::limits::{ensure_file_size, ensure_memory};
use crate::base::{Context, Error, Result, bail, ensure, error};
use crate::protocol::checkpoint::BLOCK_BYTES;
use crate::tensor::DType;

pub const FORMAT: &str = "kvscope";
/// The latest version of the format.
const VERSION: u32 = 3;
/// About how many bytes of memory a byte of the header takes, as it is built or parsed.
const HEADER_EXPANSION: usize = 24;
/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const CHECKSUM: &str = "crc32";

const DTYPES: [(DType, Dtype); 9] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::Bool, Dtype::BOOL),
];

/// A tensor's type and shape, and where its bytes begin among the file's data.
pub struct Tensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    start: usize,
}

impl Tensor {
    fn len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// An open checkpoint.
pub struct Checkpoint<'a> {
    file: &'a File,
    /// The header's metadata, without the checksum.
    pub notes: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, Tensor>,
    data_start: u64,
}

impl<'a> Checkpoint<'a> {
    /// Lays out a new file. Its tensors are zero until written, and [`seal`](Self::seal) completes it.
    pub fn create(
        file: &'a File,
        (format, version): (&str, u32),
        mut notes: BTreeMap<String, String>,
        mut tensors: Vec<(String, DType, Vec<usize>)>,
    ) -> Result<Self> {
        notes.extend([("format".to_owned(), format.to_owned()), ("version".to_owned(), version.to_string())]);
        // With the widest types first, every tensor is aligned.
        tensors.sort_by(|a, b| b.1.size().cmp(&a.1.size()).then_with(|| a.0.cmp(&b.0)));
        let mut checkpoint = Self { file, notes, tensors: BTreeMap::new(), data_start: 0 };
        let mut end = 0;
        for (name, dtype, shape) in tensors {
            let tensor = Tensor { dtype, shape, start: end };
            end += tensor.len();
            checkpoint.tensors.insert(name, tensor);
        }
        checkpoint.data_start = checkpoint.header(0)?.len() as u64;
        ensure!(
            checkpoint.data_start <= MAX_HEADER_BYTES,
            "the store has too many keys for one safetensors header"
        );
        let size = checkpoint.data_start + end as u64;
        ensure_file_size(size).and_then(|()| file.set_len(size)).map_err(Error::new)?;
        Ok(checkpoint)
    }

    /// Writes the header, and waits until the whole file is on disk.
    pub fn seal(&self) -> Result<()> {
        let header = self.header(self.checksum()?)?;
        self.file.write_all_at(&header, 0).and_then(|()| self.file.sync_all()).map_err(Error::new)
    }

    /// Reads the header, and checks all of the file against its checksum.
    pub fn open(file: &'a File) -> Result<Self> {
        let (size, mut prefix) = (file.metadata().map_err(Error::new)?.len(), [0; 8]);
        ensure!(size >= 8, "it is not a checkpoint: it has only {size} bytes");
        file.read_exact_at(&mut prefix, 0).map_err(Error::new)?;
        let header_len = u64::from_le_bytes(prefix);
        ensure!(
            header_len <= MAX_HEADER_BYTES.min(size - 8),
            "it is not a safetensors file, or is cut short inside its header"
        );
        ensure_memory(HEADER_EXPANSION * header_len as usize)?;
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, 8).map_err(Error::new)?;
        let metadata: Metadata = serde_json::from_slice(&header).context(|| "its header is damaged")?;

        let mut notes: BTreeMap<String, String> =
            metadata.metadata().iter().flatten().map(|(name, text)| (name.clone(), text.clone())).collect();
        ensure!(
            notes.get("format").is_some_and(|format| format == FORMAT),
            "it is a safetensors file, but not a kvscope checkpoint"
        );
        match notes.get("version").and_then(|version| version.parse::<u32>().ok()) {
            Some(1..=VERSION) => {}
            Some(version) if version > VERSION => bail!(
                "its format version is {version}, and this kvscope reads up to {VERSION}; upgrade kvscope"
            ),
            _ => bail!("its header is damaged: it has no version"),
        }
        let expected = (8 + header_len).saturating_add(metadata.data_len() as u64);
        ensure!(size == expected, "it is damaged: it has {size} bytes, and its header describes {expected}");
        let tensor = |(name, info): (String, &TensorInfo)| {
            let known = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype);
            let (dtype, _) =
                known.ok_or_else(|| error!("its tensor {name:?} has the unknown type {}", info.dtype))?;
            Ok((name, Tensor { dtype: *dtype, shape: info.shape.clone(), start: info.data_offsets.0 }))
        };
        let (tensors, stated) =
            (metadata.tensors().into_iter().map(tensor).collect::<Result<_>>()?, notes.remove(CHECKSUM));
        let checkpoint = Self { file, notes, tensors, data_start: 8 + header_len };
        ensure!(
            stated == Some(format!("{:08x}", checkpoint.checksum()?)),
            "it is damaged: its checksum does not match"
        );
        Ok(checkpoint)
    }

    pub fn read(&self, name: &str, offset: usize, len: usize) -> Result<Vec<u8>> {
        ensure_memory(len)?;
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, self.position(name, offset, len)?).map_err(Error::new)?;
        Ok(bytes)
    }

    pub fn write(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, self.position(name, offset, bytes.len())?).map_err(Error::new)
    }

    /// All of a tensor of 64-bit integers.
    pub fn read_words(&self, name: &str) -> Result<Vec<u64>> {
        let bytes = self.read(name, 0, self.tensors.get(name).map_or(0, Tensor::len))?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }

    pub fn write_words(&self, name: &str, words: impl Iterator<Item = u64>) -> Result<()> {
        self.write(name, 0, &words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }

    fn position(&self, name: &str, offset: usize, len: usize) -> Result<u64> {
        let tensor = self.tensors.get(name).filter(|tensor| offset + len <= tensor.len());
        Ok(self.data_start
            + (tensor.ok_or_else(|| error!("its tensor {name:?} is missing or too small"))?.start + offset)
                as u64)
    }

    /// The length and the JSON, padded to a multiple of 8 bytes.
    fn header(&self, checksum: u32) -> Result<Vec<u8>> {
        let entries =
            self.tensors.keys().map(|name| name.len() + 64).chain(self.notes.values().map(String::len));
        ensure_memory(HEADER_EXPANSION * entries.sum::<usize>())?;
        let notes: HashMap<_, _> = self
            .notes
            .clone()
            .into_iter()
            .chain([(CHECKSUM.to_owned(), format!("{checksum:08x}"))])
            .collect();
        let describe = |(name, tensor): (&String, &Tensor)| {
            let (_, dtype) = *DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype)?;
            Some((
                name.clone(),
                TensorInfo {
                    dtype,
                    shape: tensor.shape.clone(),
                    data_offsets: (tensor.start, tensor.start + tensor.len()),
                },
            ))
        };
        let mut tensors: Vec<_> = self.tensors.iter().filter_map(describe).collect();
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        // A JSON value sorts its members, so that equal stores give equal files.
        let json = serde_json::to_value(Metadata::new(Some(notes), tensors).map_err(Error::new)?)
            .map_err(Error::new)?
            .to_string();
        let len = json.len().next_multiple_of(8);
        Ok([&(len as u64).to_le_bytes()[..], json.as_bytes(), &b"       "[..len - json.len()]].concat())
    }

    /// Covers the notes, and each tensor's name, type, shape and bytes.
    fn checksum(&self) -> Result<u32> {
        let mut crc = crc32fast::Hasher::new();
        self.notes.iter().for_each(|(name, text)| crc.update(format!("{name}\n{text}\n").as_bytes()));
        for (name, tensor) in &self.tensors {
            let extents: String = tensor.shape.iter().map(|extent| format!(" {extent}")).collect();
            crc.update(format!("{name}\n{}{extents}\n", tensor.dtype.code()).as_bytes());
            for offset in (0..tensor.len()).step_by(BLOCK_BYTES) {
                crc.update(&self.read(name, offset, BLOCK_BYTES.min(tensor.len() - offset))?);
            }
        }
        Ok(crc.finalize())
    }
}
