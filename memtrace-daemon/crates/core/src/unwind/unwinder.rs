//! Finishing the walks that the kernel could not, and joining their native and Python frames.

use std::sync::Arc;

use hashbrown::HashMap;
use memtrace_common::{
    MAX_FRAMES, MAX_STACK_COPY,
    arch::{Rule, base, step},
    hash::{frame_key, moved_code_key},
    record::{self, CodePiece, Walk, end},
};

use super::{
    locator::Locator,
    rules::{Miss, Rules},
};
use crate::{
    FileId,
    effect::{Effect, Effects, MapUpdate},
    file::Mappings,
    process::{Identity, Image, JitCode},
    question::{Constant, Question},
    stack::{CopiedPages, Cut, PythonCall, PythonText, Stack, StackRef, StackStore},
};

#[derive(Default)]
pub struct Unwinder {
    pub stacks: StackStore,
    pub rules: Rules,
    locator: Locator,
    /// The Python frames of the latest walk, outermost first. It is only kept for its memory.
    calls: Vec<PythonCall>,
    /// The answers to [`Question::Constant`] since the last sweep.
    constants: HashMap<Constant, Option<PythonText>>,
}

impl Unwinder {
    pub fn add_code_piece(
        &mut self,
        image: &mut Image,
        piece: &CodePiece,
        bytes: &[u8],
    ) -> Result<(), Question> {
        let Some((file, loaded)) = &image.code.python else { return Ok(()) };
        let Some(build) = file.python_build() else { return Ok(()) };
        let text = match piece.width {
            // The kernel could not read it.
            0 => {
                let address = piece.address.wrapping_sub(loaded.anchor).wrapping_add(build.evaluator.start);
                let constant = Constant { file: file.id, address, part: piece.part };
                self.constants
                    .get(&constant)
                    .ok_or_else(|| Question::Constant(file.clone(), constant))?
                    .clone()
            }
            width => Some(PythonText { bytes: bytes.into(), width }),
        };
        image.stacks.codes.add_piece(piece, text, build.minor, &mut self.stacks.functions);
        Ok(())
    }

    pub fn set_constant(&mut self, constant: Constant, text: Option<PythonText>) {
        self.constants.insert(constant, text);
    }

    /// Takes in a stack that the kernel has walked as far as it goes.
    pub fn define(
        &mut self,
        image: &mut Image,
        walk: &Walk,
        addresses: &[u64],
        now: u64,
        effects: &mut Effects,
    ) -> Result<(), Question> {
        if walk.end == end::RULE_MISSING
            && let Some((file, offset)) = image.code.mappings.find(walk.registers.pc)
        {
            self.rules.learn(file, offset, miss(walk), now, effects)?;
        }
        image.stacks.prefetch(walk.id);
        self.locate(&image.code.mappings, walk, addresses, Cut::from_end(walk.end))?;
        let python = image.stacks.take_parts(&walk.header).python;
        let stack = self.assemble(image, walk, &python, effects);
        // Most stacks are the heap's, and the call comes next.
        image.memory.heap.accounts.prefetch(&stack);
        image.stacks.define(walk, stack);
        Ok(())
    }

    /// Teaches the rule that a walk has lacked, if that needs nothing to be read. The image may be older than the walk.
    pub fn teach_early(&mut self, image: &Image, walk: &Walk, now: u64, effects: &mut Effects) {
        if walk.end == end::RULE_MISSING
            && let Some((file, offset)) = image.code.mappings.find(walk.registers.pc)
            // Another file may have been mapped there since.
            && file.stamp.key() == walk.file_key
        {
            let _ = self.rules.learn(file, offset, miss(walk), now, effects);
        }
    }

    /// Finishes a walk from the pages that came before it, and teaches the kernel the rules that it took.
    pub fn finish(
        &mut self,
        image: &mut Image,
        walk: &Walk,
        addresses: &[u64],
        now: u64,
        effects: &mut Effects,
    ) -> Result<(), Question> {
        let mut parts = image.stacks.take_parts(&walk.header);
        let mut walk = *walk;
        let mut addresses = addresses.to_vec();
        let mappings = &image.code.mappings;
        let unwound = self.unwind(mappings, &mut walk, &mut parts.pages, &mut addresses, now, effects);
        match unwound.and_then(|cut| self.locate(mappings, &walk, &addresses, cut)) {
            Ok(()) => {
                let stack = self.assemble(image, &walk, &parts.python, effects);
                image.stacks.set_copied(walk.header.tid, stack);
                Ok(())
            }
            Err(question) => {
                image.stacks.put_back(&walk.header, parts);
                Err(question)
            }
        }
    }

    /// Adds the outer frames to `addresses`, and says why they end early, if they do.
    fn unwind(
        &mut self,
        mappings: &Mappings,
        walk: &mut Walk,
        pages: &mut CopiedPages,
        addresses: &mut Vec<u64>,
        now: u64,
        effects: &mut Effects,
    ) -> Result<Option<Cut>, Question> {
        let copy_end = walk.registers.sp.saturating_add(MAX_STACK_COPY as u64);
        let mut miss = miss(walk);
        let moved = moved_key(walk);
        let registers = &mut walk.registers;
        loop {
            let rule = match mappings.find(registers.pc) {
                Some((file, offset)) => self.rules.learn(file, offset, miss.take(), now, effects)?,
                None if mappings.is_code(registers.pc) => Rule::new(base::FRAME_POINTER, 0),
                None => return Ok(Some(Cut::NoUnwindInfo)),
            };
            if let Some(key) = moved {
                effects.update(MapUpdate::TeachRule { key: frame_key(key, registers.pc), rule });
            }
            let end = step(registers, rule, pages);
            walk.hijacks.undo(registers);
            match end {
                end::WALKING if addresses.len() >= MAX_FRAMES => return Ok(Some(Cut::TooDeep)),
                end::WALKING => addresses.push(registers.pc),
                end::UNREADABLE if pages.missing.is_some_and(|address| address >= copy_end) => {
                    return Ok(Some(Cut::TooLarge));
                }
                end => return Ok(Cut::from_end(end)),
            }
        }
    }

    /// Turns addresses into places in files, which the locator keeps for [`Self::assemble`].
    fn locate(
        &mut self,
        mappings: &Mappings,
        walk: &Walk,
        addresses: &[u64],
        cut: Option<Cut>,
    ) -> Result<(), Question> {
        self.locator.locate(mappings, (walk, addresses), cut, &mut self.rules, &mut self.stacks)
    }

    /// Each call of the evaluator runs some of the Python frames. They are paired from the innermost outwards,
    /// since either stack may lack its outer end.
    fn assemble(
        &mut self,
        image: &mut Image,
        walk: &Walk,
        sent: &[record::PythonFrame],
        effects: &mut Effects,
    ) -> StackRef {
        let native = &self.locator.native;
        let mut depth = 0;
        self.calls.clear();
        self.calls.extend(sent.iter().take(MAX_FRAMES).rev().map(|frame| {
            if let Some(&evaluator) = native.evaluators.iter().nth_back(frame.call as usize) {
                depth = depth.max(evaluator);
            }
            PythonCall { code: frame.code, instruction: frame.instruction, depth }
        }));
        let python = self.stacks.python_stack(&walk.header, &self.calls, &mut image.stacks.codes);
        let python_cut = match walk.python_end {
            _ if python.len() < self.calls.len() => Some(Cut::PythonUnreadable),
            _ if sent.len() > MAX_FRAMES => Some(Cut::PythonTooDeep),
            end::WHOLE => None,
            end::TOO_DEEP => Some(Cut::PythonTooDeep),
            end::RULE_MISSING => Some(Cut::Behind),
            // It is not running Python.
            _ if native.evaluators.is_empty() && sent.is_empty() => None,
            end::UNREADABLE => Some(Cut::PythonUnreadable),
            _ => Some(Cut::PythonUnknown),
        };
        if image.code.jit.is_none() && native.has_anonymous {
            let Identity { id, pid, uid, started, .. } = image.identity;
            let jit = image.code.jit.insert(Arc::new(JitCode { image: id, pid, uid, started }));
            effects.push(Effect::FindPerfMap(jit.clone()));
        }
        let stack = Stack {
            python,
            cut: python_cut.or(native.cut),
            guessed: native.guessed,
            in_recorder: native.in_recorder,
            ..Stack::default()
        };
        self.stacks.intern_sent(&walk.header, &native.frames, stack)
    }

    /// Drops what no process needs any more.
    pub fn sweep(&mut self, is_open: impl Fn(FileId) -> bool, effects: &mut Effects) {
        self.stacks.sweep();
        self.rules.sweep(is_open, effects);
        self.constants = HashMap::new();
    }
}

/// The rule that the kernel lacked. `None` if the walk has stopped because the kernel could not tell which file the
/// address was in.
fn miss(walk: &Walk) -> Option<Miss> {
    (walk.file_key != 0 && moved_key(walk).is_none())
        .then_some(Miss { time: walk.header.time, file_key: walk.file_key })
}

/// Set if the walk has stopped in a copy that the program has made of its code, whose rules the kernel keeps by address.
fn moved_key(walk: &Walk) -> Option<u64> {
    Some(moved_code_key(walk.header.image)).filter(|&key| key == walk.file_key)
}
