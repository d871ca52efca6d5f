//! Reads a binary capture as the JSON that its node would have written.

use std::io::{self, Read};

use super::decoder::{Block, Decoder};
use crate::base::{Error, Result, error};
use crate::trace::chrome::ChromeWriter;

/// How much text is made ahead of the reader.
const CHUNK_BYTES: usize = 64 << 10;

/// The JSON text of a binary capture. It is whole even if the file is not: it ends with the last good block.
pub struct JsonStream<R> {
    decoder: Decoder<R>,
    chrome: ChromeWriter,
    block: Block,
    /// How many of the block's events, and then its requests, have been formatted.
    formatted: usize,
    /// How much of the writer's text has been read.
    read: usize,
    has_ended: bool,
    damage: Option<Error>,
}

impl<R: Read> JsonStream<R> {
    /// Fails unless the file has a known version and a first block, which says what node it comes from.
    pub fn new(source: R) -> Result<Self> {
        let mut decoder = Decoder::new(source)?;
        let block = decoder.next_block()?.ok_or_else(|| error!("it is a binary capture with no block"))?;
        let chrome = ChromeWriter::new(decoder.pid, &block.description.origin.node);
        let mut stream =
            Self { decoder, chrome, block, formatted: 0, read: 0, has_ended: false, damage: None };
        stream.begin_block();
        Ok(stream)
    }

    /// Once the text has been read: why the rest of the file was left out, if any was.
    pub fn damage(&self) -> Option<&Error> {
        self.damage.as_ref()
    }

    fn begin_block(&mut self) {
        self.formatted = 0;
        self.block.labels.iter().for_each(|(name, label)| self.chrome.set_label(*name, label));
        self.block.requests.sort_by_key(ChromeWriter::request_order);
    }

    /// Formats one record, or moves on to the next block or the ending.
    fn advance(&mut self) {
        let Block { scale, threads, events, requests, .. } = &mut self.block;
        if let Some(&(thread, event)) = events.get(self.formatted) {
            self.chrome.events(&threads[thread], &[event], scale);
        } else if let Some(request) = requests.get(self.formatted - events.len()) {
            self.chrome.request(request, scale);
        } else {
            // Only one block's records need be in memory.
            (*events, *requests) = (Vec::new(), Vec::new());
            return self.next_block();
        }
        self.formatted += 1;
    }

    fn next_block(&mut self) {
        match self.decoder.next_block() {
            Ok(Some(block)) => {
                self.block = block;
                self.begin_block();
            }
            outcome => {
                self.damage = outcome.err();
                self.has_ended = true;
                self.chrome.text().extend(self.block.description.ending());
            }
        }
    }
}

impl<R: Read> Read for JsonStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.read == self.chrome.text().len() {
            self.chrome.text().clear();
            self.read = 0;
            while !self.has_ended && self.chrome.text().len() < CHUNK_BYTES {
                self.advance();
            }
        }
        let count = (&self.chrome.text()[self.read..]).read(buffer)?;
        self.read += count;
        Ok(count)
    }
}
