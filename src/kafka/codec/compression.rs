//! The body of a batch, decompressed a piece at a time.
//!
//! Records are slices of a piece. Even an uncompressed body is copied into pieces, so that a record
//! that stays long does not keep a whole fetch response in memory.

use std::io::{self, Read};

use bytes::{Buf, Bytes};

use super::{BatchHeader, Malformed};
use crate::model::limits::SMALL_RECORD_BYTES;

/// So a large record never shares a piece.
const PIECE_BYTES: usize = SMALL_RECORD_BYTES;
const SNAPPY: i16 = 2;
/// The header of snappy-java's framing: this, and two version numbers.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// Snappy's longest copy gives 64 bytes for 3.
const MAX_SNAPPY_RATIO: usize = 22;

const CUT_OFF: &str = "the batch ends within a record";

enum Source {
    Plain(Bytes),
    Compressed(Box<dyn Read + Send + Sync>),
}

pub struct Pieces {
    /// Unset once it has ended.
    source: Option<Source>,
    piece: Bytes,
    /// How much of the piece is consumed.
    consumed: usize,
}

impl Pieces {
    pub fn new(body: Bytes, codec: i16, magic: i8) -> Result<Self, Malformed> {
        let source = match codec {
            0 => Source::Plain(body),
            1 => Source::Compressed(Box::new(flate2::bufread::MultiGzDecoder::new(
                body.reader(),
            ))),
            SNAPPY => Source::Compressed(Box::new(Snappy::new(body))),
            3 => {
                let body = if magic == 0 {
                    with_lz4_checksum(&body)
                } else {
                    body
                };
                Source::Compressed(Box::new(lz4_flex::frame::FrameDecoder::new(body.reader())))
            }
            4 => {
                let decoder = zstd::Decoder::with_buffer(body.reader()).map_err(undecodable)?;
                Source::Compressed(Box::new(decoder))
            }
            _ => {
                return Err(Malformed(format!(
                    "the batch has the unknown codec {codec}"
                )));
            }
        };
        Ok(Self {
            source: Some(source),
            piece: Bytes::new(),
            consumed: 0,
        })
    }

    /// The next bytes: at least `wanted`, unless the body ends first.
    #[inline]
    pub fn peek(&mut self, wanted: usize) -> Result<&[u8], Malformed> {
        if self.piece.len() - self.consumed < wanted {
            self.next_piece(wanted).map_err(undecodable)?;
        }
        Ok(&self.piece[self.consumed..])
    }

    /// Consumes `size` bytes, and returns them with the piece that they are in.
    #[inline]
    pub fn take(&mut self, size: usize) -> Result<(&[u8], &Bytes), Malformed> {
        if self.peek(size)?.len() < size {
            return Err(CUT_OFF.into());
        }
        self.consumed += size;
        Ok((
            &self.piece[self.consumed - size..self.consumed],
            &self.piece,
        ))
    }

    /// The current piece, and how much of it is consumed.
    pub fn current(&mut self) -> (&Bytes, &mut usize) {
        (&self.piece, &mut self.consumed)
    }

    /// Consumes `size` bytes, a piece at a time.
    pub fn skip(&mut self, mut size: usize) -> Result<(), Malformed> {
        while size > 0 {
            let step = self.peek(1)?.len().min(size);
            if step == 0 {
                return Err(CUT_OFF.into());
            }
            self.consumed += step;
            size -= step;
        }
        Ok(())
    }

    /// Lets go of a piece that is used up.
    pub fn release(&mut self) {
        if self.consumed == self.piece.len() {
            (self.piece, self.consumed) = (Bytes::new(), 0);
        }
    }

    fn next_piece(&mut self, wanted: usize) -> io::Result<()> {
        let Some(source) = &mut self.source else {
            return Ok(());
        };
        let rest = &self.piece[self.consumed..];
        let size = wanted.max(PIECE_BYTES);
        let missing = size - rest.len();
        let mut piece = match source {
            Source::Plain(body) => [rest, &body.split_to(missing.min(body.len()))].concat(),
            Source::Compressed(reader) => {
                // It grows with the bytes that come, whatever length the record claims.
                let mut piece = Vec::with_capacity(PIECE_BYTES);
                piece.extend_from_slice(rest);
                reader.take(missing as u64).read_to_end(&mut piece)?;
                piece
            }
        };
        if piece.len() < size {
            self.source = None;
        }
        piece.shrink_to_fit();
        self.piece = piece.into();
        self.consumed = 0;
        Ok(())
    }
}

/// The most that one of these batches decompresses at once. librdkafka writes a whole batch as one
/// block of snappy.
pub fn largest_block(mut batches: &[u8]) -> usize {
    let mut largest = 0;
    while let Ok(Some(header)) = BatchHeader::read(batches) {
        let (batch, rest) = batches.split_at(header.size);
        batches = rest;
        if header.magic == 2 && header.codec() == SNAPPY {
            let body = header.body(batch);
            let claimed = snap::raw::decompress_len(body).ok();
            let claimed = claimed.filter(|_| !body.starts_with(XERIAL_MAGIC));
            largest = largest.max(claimed.unwrap_or(0).min(body.len() * MAX_SNAPPY_RATIO));
        }
    }
    largest
}

fn undecodable(error: io::Error) -> Malformed {
    Malformed(format!("the batch cannot be decompressed: {error}"))
}

/// Clients of format 0 computed the frame header's checksum wrongly (KIP-57), and Java ignores it.
fn with_lz4_checksum(frame: &[u8]) -> Bytes {
    const FLAGS_OFFSET: usize = 4;
    const HAS_CONTENT_SIZE: u8 = 0x08;
    let mut frame = frame.to_vec();
    let has_size = frame
        .get(FLAGS_OFFSET)
        .is_some_and(|flags| flags & HAS_CONTENT_SIZE != 0);
    let end = FLAGS_OFFSET + if has_size { 10 } else { 2 };
    if end < frame.len() {
        frame[end] = (twox_hash::XxHash32::oneshot(0, &frame[FLAGS_OFFSET..end]) >> 8) as u8;
    }
    frame.into()
}

/// Reads Java's framing, or the single raw block that librdkafka writes.
struct Snappy {
    input: Bytes,
    is_framed: bool,
    block: Bytes,
}

impl Snappy {
    fn new(input: Bytes) -> Self {
        Self {
            is_framed: input.starts_with(XERIAL_MAGIC),
            input,
            block: Bytes::new(),
        }
    }

    fn next_block(&mut self) -> io::Result<()> {
        let mut take = |size: usize| match size <= self.input.len() {
            true => Ok(self.input.split_to(size)),
            false => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
        };
        let compressed = if self.is_framed {
            let mut prefix = take(4)?;
            // Streams may be concatenated, each with its header.
            if XERIAL_MAGIC.starts_with(&prefix) {
                return take(XERIAL_HEADER_BYTES - 4).map(drop);
            }
            take(prefix.get_u32() as usize)?
        } else {
            std::mem::take(&mut self.input)
        };
        if snap::raw::decompress_len(&compressed)? > compressed.len() * MAX_SNAPPY_RATIO {
            return Err(io::Error::other(
                "a block claims more bytes than snappy can give",
            ));
        }
        self.block = snap::raw::Decoder::new()
            .decompress_vec(&compressed)?
            .into();
        Ok(())
    }
}

impl Read for Snappy {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.block.is_empty() && !self.input.is_empty() {
            self.next_block()?;
        }
        (&mut self.block).reader().read(buffer)
    }
}
