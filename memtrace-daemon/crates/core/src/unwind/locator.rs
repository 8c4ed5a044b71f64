//! Turning a walk's addresses into frames.

use memtrace_common::{MAX_FRAMES, record::Walk};

use super::rules::Rules;
use crate::{
    file::Mappings,
    question::Question,
    stack::{Cut, Frame, Place, StackStore},
};

/// How many addresses are remembered.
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
    /// For each frame that is in a Python evaluator, outermost first: how many frames there are down to and with it.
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
    /// The latest walk's outermost addresses, innermost first, as far as each is a frame in a file that the cache could keep.
    reusable: Vec<u64>,
    /// The [`Mappings::version`] for which those hold.
    version: u64,
    /// The frames that a walk doesn't share with the one before, innermost first. It is only kept for its memory.
    inner: Vec<(Frame, Code)>,
}

impl Default for Locator {
    fn default() -> Self {
        Self {
            cache: vec![None; 1 << CACHE_BITS].into(),
            native: NativeFrames::default(),
            reusable: Vec::new(),
            version: 0,
            inner: Vec::new(),
        }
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
        let may_share = version == self.version && addresses.len() <= MAX_FRAMES;
        let mut shared = if may_share { common_end(&self.reusable, addresses) } else { 0 };
        let mut first_reusable = 0;
        self.inner.clear();
        for (index, &address) in addresses[..addresses.len() - shared].iter().enumerate() {
            let slot =
                &mut self.cache[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as usize];
            let (frame, code) = match slot {
                Some(known) if (known.address, known.version) == (address, version) => {
                    (known.frame, known.code)
                }
                _ => look_up(slot, mappings, address, rules, stacks)?,
            };
            let is_kept = slot.is_some_and(|known| (known.address, known.version) == (address, version));
            if !(is_kept && matches!(code, Code::InFile | Code::Evaluator)) {
                first_reusable = index + 1;
            }
            let cut = match code {
                Code::Recorder => {
                    native.in_recorder |= index == 0;
                    continue;
                }
                // It was no frame pointer that led here, so whatever follows is no caller either.
                Code::None if native.guessed => Cut::NoUnwindInfo,
                _ if self.inner.len() == MAX_FRAMES => Cut::TooDeep,
                _ => {
                    native.has_anonymous |= matches!(code, Code::None | Code::Generated);
                    self.inner.push((frame, code));
                    continue;
                }
            };
            native.cut = Some(cut);
            shared = 0;
            first_reusable = addresses.len();
            break;
        }
        native.replace_inner(shared, &self.inner);
        addresses[first_reusable..].clone_into(&mut self.reusable);
        self.version = version;
        Ok(())
    }
}

impl NativeFrames {
    /// Keeps so many outer frames, and puts those that are `inner`, innermost first, inside them.
    fn replace_inner(&mut self, kept: usize, inner: &[(Frame, Code)]) {
        self.frames.truncate(kept);
        while self.evaluators.pop_if(|depth| usize::from(*depth) > kept).is_some() {}
        for &(frame, code) in inner.iter().rev() {
            self.frames.push(frame);
            if code == Code::Evaluator {
                self.evaluators.push(self.frames.len() as u16);
            }
        }
    }
}

/// How many words at their ends two lists have in common.
fn common_end(a: &[u64], b: &[u64]) -> usize {
    // Eight at a time, with no branch between them.
    let are_same =
        |(a, b): &(&[u64; 8], &[u64; 8])| a.iter().zip(*b).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0;
    let whole =
        8 * a.as_rchunks().1.iter().rev().zip(b.as_rchunks().1.iter().rev()).take_while(are_same).count();
    whole + a.iter().rev().skip(whole).zip(b.iter().rev().skip(whole)).take_while(|(a, b)| a == b).count()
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
