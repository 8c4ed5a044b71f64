//! Turning a walk's addresses into frames.

use memtrace_common::{MAX_FRAMES, record::Walk};

use super::rules::Rules;
use crate::{
    file::Mappings,
    question::Question,
    stack::{Cut, Frame, Place, StackStore},
};

/// How many addresses are remembered. A stack's outer frames are those of the last one, so few are needed.
const CACHE_BITS: u32 = 13;

/// What lies at an address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Code {
    None,
    Generated,
    InFile,
    Evaluator,
    Recorder,
}

#[derive(Clone, Copy)]
struct Located {
    address: u64,
    /// The [`Mappings::version`] for which it holds.
    version: u64,
    frame: Frame,
    code: Code,
}

/// The native half of a stack.
#[derive(Default)]
pub struct NativeFrames {
    /// Outermost first.
    pub frames: Vec<Frame>,
    /// For each frame that is in a Python evaluator, innermost first: how many frames are inside it.
    pub evaluators: Vec<u16>,
    pub cut: Option<Cut>,
    /// Whether some of it was walked by frame pointers.
    pub guessed: bool,
    /// Whether any frame is in no file.
    pub has_anonymous: bool,
    /// Whether the innermost address was the recorder's.
    pub in_recorder: bool,
}

/// Keeps the frames of the latest walk, and what it has found at recent addresses.
pub struct Locator {
    cache: Box<[Option<Located>]>,
    pub native: NativeFrames,
}

impl Default for Locator {
    fn default() -> Self {
        Self { cache: vec![None; 1 << CACHE_BITS].into(), native: NativeFrames::default() }
    }
}

impl Locator {
    /// Sets `native` from `addresses`, which are innermost first. `cut` says why the walk has ended early.
    pub fn locate(
        &mut self,
        mappings: &Mappings,
        (walk, addresses): (&Walk, &[u64]),
        cut: Option<Cut>,
        rules: &mut Rules,
        stacks: &mut StackStore,
    ) -> Result<(), Question> {
        let native = &mut self.native;
        native.frames.clear();
        native.evaluators.clear();
        native.guessed = walk.registers.guesses != 0;
        native.has_anonymous = false;
        native.in_recorder = false;
        native.cut = match cut {
            None | Some(Cut::TooDeep | Cut::Behind) => cut,
            // What was taken for a frame pointer has led nowhere.
            Some(_) if native.guessed => Some(Cut::NoUnwindInfo),
            Some(_) => cut,
        };
        let version = mappings.version();
        for (index, &address) in addresses.iter().enumerate() {
            let slot =
                &mut self.cache[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as usize];
            let (frame, code) = match slot {
                Some(known) if (known.address, known.version) == (address, version) => {
                    (known.frame, known.code)
                }
                _ => look_up(slot, mappings, address, rules, stacks)?,
            };
            match code {
                Code::Recorder => {
                    native.in_recorder |= index == 0;
                    continue;
                }
                // It was no frame pointer that led here, so whatever follows is no caller either.
                Code::None if native.guessed => {
                    native.cut = Some(Cut::NoUnwindInfo);
                    break;
                }
                _ if native.frames.len() == MAX_FRAMES => {
                    native.cut = Some(Cut::TooDeep);
                    break;
                }
                Code::None | Code::Generated => native.has_anonymous = true,
                Code::Evaluator => native.evaluators.push(native.frames.len() as u16),
                Code::InFile => {}
            }
            native.frames.push(frame);
        }
        native.frames.reverse();
        Ok(())
    }
}

/// Finds what lies at `address`, and keeps that in `slot` unless more may yet be learned of its file.
#[cold]
fn look_up(
    slot: &mut Option<Located>,
    mappings: &Mappings,
    address: u64,
    rules: &mut Rules,
    stacks: &mut StackStore,
) -> Result<(Frame, Code), Question> {
    let found = mappings.find(address);
    let code = match found {
        None if mappings.is_code(address) => Code::Generated,
        None => Code::None,
        Some((file, _)) if file.is_recorder() => Code::Recorder,
        Some((file, offset)) if rules.is_evaluator(file, offset)? => Code::Evaluator,
        Some(_) => Code::InFile,
    };
    let frame = Frame::new(found.map_or(Place::Anonymous(address), |(file, at)| Place::File(file.id, at)));
    if let Some(file) = frame.file().filter(|_| code != Code::Recorder) {
        stacks.note_offset(file, frame.offset());
    }
    if found.is_none_or(|(file, _)| file.info().is_some() && !file.lacks_evaluator_parts()) {
        *slot = Some(Located { address, version: mappings.version(), frame, code });
    }
    Ok((frame, code))
}
