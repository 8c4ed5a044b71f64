//! Qualified names for the functions that have no mangled name in their debug information.
//!
//! gcc leaves it out for all that can't be linked to: static functions, lambdas, anonymous namespaces, and the templates
//! that are instantiated with those. So the name is put together from the entries around the function's.

use std::rc::Rc;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitOffset, UnitRef};
use hashbrown::HashMap;

use crate::{bytes::Bytes, demangle::try_demangle};

/// How many references, and how many scopes, are followed. A damaged file can have a circle of them.
const MAX_STEPS: usize = 32;

/// A namespace, a type or a function.
struct Scope {
    start: usize,
    end: usize,
    parent: Option<usize>,
}

struct IndexedUnit<'a> {
    unit: Unit<Bytes<'a>>,
    /// In order of their starts.
    scopes: Vec<Scope>,
}

impl<'a> IndexedUnit<'a> {
    fn read(dwarf: &Dwarf<Bytes<'a>>, start: usize) -> gimli::Result<Self> {
        let unit = dwarf.unit(dwarf.unit_header(DebugInfoOffset(start))?)?;
        let mut scopes = Vec::<Scope>::new();
        let mut open = Vec::<(isize, usize)>::new();
        let mut entries = unit.entries_raw(None)?;
        while !entries.is_empty() {
            let start = entries.next_offset().0;
            let depth = entries.next_depth();
            while let Some((_, index)) = open.pop_if(|(outer, _)| *outer >= depth) {
                scopes[index].end = start;
            }
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            entries.skip_attributes(abbreviation.attributes())?;
            let is_scope = matches!(
                abbreviation.tag(),
                gimli::DW_TAG_namespace
                    | gimli::DW_TAG_class_type
                    | gimli::DW_TAG_structure_type
                    | gimli::DW_TAG_union_type
                    | gimli::DW_TAG_subprogram
            );
            if is_scope && abbreviation.has_children() {
                scopes.push(Scope { start, end: usize::MAX, parent: open.last().map(|&(_, index)| index) });
                open.push((depth, scopes.len() - 1));
            }
        }
        Ok(Self { unit, scopes })
    }

    fn parent_of(&self, offset: UnitOffset) -> Option<UnitOffset> {
        let mut scope = &self.scopes[self.scopes.partition_point(|it| it.start < offset.0).checked_sub(1)?];
        while scope.end <= offset.0 {
            scope = &self.scopes[scope.parent?];
        }
        Some(UnitOffset(scope.start))
    }
}

/// An entry of any unit, in the main file, a split one or the supplement.
struct Entry<'d, 'a> {
    dwarf: &'d Dwarf<Bytes<'a>>,
    unit: Rc<IndexedUnit<'a>>,
    offset: UnitOffset,
}

/// What an entry and those that it completes say of a scope.
struct Declaration<'d, 'a> {
    /// The last of them, which stands where the source declares it.
    entry: Entry<'d, 'a>,
    tag: gimli::DwTag,
    name: Option<String>,
    demangled: Option<String>,
}

/// The units that have been indexed so far. A file is known by the address of its `.debug_info`.
#[derive(Default)]
pub struct Scopes<'a> {
    units: HashMap<(usize, usize), Option<Rc<IndexedUnit<'a>>>>,
    unit_starts: HashMap<usize, Vec<usize>>,
}

fn key_of(dwarf: &Dwarf<Bytes>) -> usize {
    gimli::Section::reader(&dwarf.debug_info).slice().as_ptr().addr()
}

impl<'a> Scopes<'a> {
    /// The name of the function at `offset` in `unit`, with its namespaces and types but with no parameters.
    pub fn qualified_name(&mut self, unit: UnitRef<Bytes<'a>>, offset: UnitOffset) -> Option<String> {
        let mut next = Some(self.entry_at(unit.dwarf, unit.header.debug_info_offset()?.0 + offset.0)?);
        let mut names = Vec::<String>::new();
        while let Some(entry) = next.take().filter(|_| names.len() < MAX_STEPS) {
            let Declaration { entry, tag, name, demangled } = self.declaration(entry)?;
            if let Some(whole) = demangled {
                names.push(whole);
                break;
            }
            let unnamed = match names.last() {
                _ if tag == gimli::DW_TAG_namespace => "(anonymous namespace)",
                Some(member) if member.starts_with("operator()") => "{lambda}",
                _ => "{unnamed type}",
            };
            names.push(name.unwrap_or_else(|| unnamed.into()));
            next = entry.unit.parent_of(entry.offset).map(|offset| Entry { offset, ..entry });
        }
        names.reverse();
        Some(names.join("::"))
    }

    /// `offset` counts from the start of `.debug_info`.
    fn entry_at<'d>(&mut self, dwarf: &'d Dwarf<Bytes<'a>>, offset: usize) -> Option<Entry<'d, 'a>> {
        let starts = self.unit_starts.entry(key_of(dwarf)).or_insert_with(|| {
            let mut headers = dwarf.units();
            std::iter::from_fn(|| Some(headers.next().ok()??.debug_info_offset()?.0)).collect()
        });
        let start = starts[starts.partition_point(|&start| start <= offset).checked_sub(1)?];
        let read = || IndexedUnit::read(dwarf, start).ok().map(Rc::new);
        let unit = self.units.entry((key_of(dwarf), start)).or_insert_with(read).clone()?;
        Some(Entry { dwarf, unit, offset: UnitOffset(offset - start) })
    }

    fn declaration<'d>(&mut self, mut entry: Entry<'d, 'a>) -> Option<Declaration<'d, 'a>> {
        let mut name = None;
        let mut demangled = None;
        for _ in 0..MAX_STEPS {
            let found = entry.unit.unit.entry(entry.offset).ok()?;
            let text = |attribute| {
                let text = entry.dwarf.attr_string(&entry.unit.unit, found.attr_value(attribute)?).ok()?;
                Some(text.text().into_owned())
            };
            name = name.or_else(|| text(gimli::DW_AT_name));
            demangled = demangled.or_else(|| try_demangle(&text(gimli::DW_AT_linkage_name)?));
            let origin = found.attr_value(gimli::DW_AT_abstract_origin);
            entry = match origin.or_else(|| found.attr_value(gimli::DW_AT_specification)) {
                None => return Some(Declaration { entry, tag: found.tag(), name, demangled }),
                Some(AttributeValue::UnitRef(offset)) => Entry { offset, ..entry },
                Some(AttributeValue::DebugInfoRef(offset)) => self.entry_at(entry.dwarf, offset.0)?,
                Some(AttributeValue::DebugInfoRefSup(offset)) => {
                    self.entry_at(entry.dwarf.sup()?, offset.0)?
                }
                Some(_) => return None,
            };
        }
        None
    }
}
